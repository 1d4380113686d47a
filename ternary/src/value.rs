//! The values of GGUF metadata, with the types and ids of `docs/gguf.md` in ggml.

use std::fmt;

use crate::Texts;

/// Declares the two enums, from a row for each type of number: its variant, its id and its type.
macro_rules! values {
    ($($name:ident $id:literal $number:ty,)*) => {
        /// The type of a value or of an array's elements. Its number is its id in a file.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "the names are GGUF's")]
        pub enum ValueType {
            $($name = $id,)*
            Bool = 7,
            String = 8,
            Array = 9,
        }

        /// What a key holds.
        #[derive(Clone, Debug, PartialEq)]
        #[expect(missing_docs, reason = "the names are GGUF's")]
        pub enum Value {
            $($name($number),)*
            Bool(bool),
            String(String),
            /// An array of strings.
            Texts(Texts),
            /// Any other array, with the type of its elements.
            Array(ValueType, Vec<Value>),
        }

        impl ValueType {
            /// The type with this id.
            pub fn from_id(id: u32) -> Option<Self> {
                let all = [$(Self::$name,)* Self::Bool, Self::String, Self::Array];
                all.into_iter().find(|&own| own as u32 == id)
            }

            /// The bytes of a value, unless they depend on its length.
            pub fn size(self) -> Option<usize> {
                match self {
                    $(Self::$name => Some(size_of::<$number>()),)*
                    Self::Bool => Some(1),
                    Self::String | Self::Array => None,
                }
            }

            /// The number or flag that a file holds as `bytes`, if they are one of this type.
            #[inline]
            pub fn decode(self, bytes: &[u8]) -> Option<Value> {
                match (self, bytes) {
                    $((Self::$name, _) => {
                        Some(Value::$name(<$number>::from_le_bytes(*bytes.as_array()?)))
                    })*
                    (Self::Bool, &[flag @ (0 | 1)]) => Some(Value::Bool(flag == 1)),
                    _ => None,
                }
            }
        }

        impl Value {
            /// Its type.
            pub fn value_type(&self) -> ValueType {
                match self {
                    $(Self::$name(_) => ValueType::$name,)*
                    Self::Bool(_) => ValueType::Bool,
                    Self::String(_) => ValueType::String,
                    Self::Texts(_) | Self::Array(..) => ValueType::Array,
                }
            }

            /// Appends the bytes that follow its type in a file.
            pub fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name(number) => out.extend(number.to_le_bytes()),)*
                    Self::Bool(flag) => out.push(u8::from(*flag)),
                    Self::String(text) => Self::encode_text(text, out),
                    Self::Texts(texts) => {
                        begin_array(ValueType::String, texts.len(), out);
                        texts.iter().for_each(|text| Self::encode_text(text, out));
                    }
                    Self::Array(element_type, values) => {
                        begin_array(*element_type, values.len(), out);
                        values.iter().for_each(|value| value.encode(out));
                    }
                }
            }
        }

        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                match self {
                    $(Self::$name(number) => write!(f, "{number}"),)*
                    Self::Bool(flag) => write!(f, "{flag}"),
                    Self::String(text) => f.write_str(text),
                    Self::Texts(texts) => write!(f, "a list of {} values", texts.len()),
                    Self::Array(_, values) => write!(f, "a list of {} values", values.len()),
                }
            }
        }
    };
}

values! {
    U8 0 u8,
    I8 1 i8,
    U16 2 u16,
    I16 3 i16,
    U32 4 u32,
    I32 5 i32,
    F32 6 f32,
    U64 10 u64,
    I64 11 i64,
    F64 12 f64,
}

fn begin_array(element_type: ValueType, length: usize, out: &mut Vec<u8>) {
    out.extend((element_type as u32).to_le_bytes());
    out.extend((length as u64).to_le_bytes());
}

impl Value {
    /// Appends a string as a file holds it, be it a value, a key or a tensor's name.
    pub fn encode_text(text: &str, out: &mut Vec<u8>) {
        out.extend((text.len() as u64).to_le_bytes());
        out.extend(text.as_bytes());
    }

    /// The value, if it is a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// The value, if it is an integer of any type.
    pub fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(whole) => whole.into(),
            Self::I8(whole) => whole.into(),
            Self::U16(whole) => whole.into(),
            Self::I16(whole) => whole.into(),
            Self::U32(whole) => whole.into(),
            Self::I32(whole) => whole.into(),
            Self::U64(whole) => whole.into(),
            Self::I64(whole) => whole.into(),
            _ => return None,
        })
    }

    /// The value, if it is a float of either type.
    pub fn as_float(&self) -> Option<f64> {
        match *self {
            Self::F32(real) => Some(real.into()),
            Self::F64(real) => Some(real),
            _ => None,
        }
    }

    /// The value, if it is a number of any type.
    pub fn as_number(&self) -> Option<f64> {
        self.as_integer().map(|whole| whole as f64).or(self.as_float())
    }

    /// The number of its elements, if it is an array.
    pub fn array_length(&self) -> Option<usize> {
        match self {
            Self::Texts(texts) => Some(texts.len()),
            Self::Array(_, values) => Some(values.len()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_has_the_id_and_the_bytes_of_the_specification() {
        let cases: [(u32, &[u8], Value); 11] = [
            (0, &[0xfe], Value::U8(254)),
            (1, &[0xfe], Value::I8(-2)),
            (2, &[1, 0xff], Value::U16(0xff01)),
            (3, &[0, 0xff], Value::I16(-256)),
            (4, &[1, 0, 0, 0x80], Value::U32(0x8000_0001)),
            (5, &[0, 0, 0, 0x80], Value::I32(i32::MIN)),
            (6, &[0, 0, 0xc0, 0x3f], Value::F32(1.5)),
            (7, &[1], Value::Bool(true)),
            (10, &[2, 0, 0, 0, 0, 0, 0, 0x80], Value::U64((1 << 63) + 2)),
            (11, &[0xff; 8], Value::I64(-1)),
            (12, &[0, 0, 0, 0, 0, 0, 0xf8, 0x3f], Value::F64(1.5)),
        ];
        for (id, bytes, value) in cases {
            let mut encoded = Vec::new();
            value.encode(&mut encoded);
            let own = ValueType::from_id(id).unwrap();
            assert_eq!(
                (own, own.size(), &*encoded),
                (value.value_type(), Some(bytes.len()), bytes)
            );
            assert_eq!(own.decode(bytes), Some(value));
        }
        assert_eq!((ValueType::Bool.decode(&[2]), ValueType::from_id(13)), (None, None));
    }
}
