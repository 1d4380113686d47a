//! What parsing a PyTorch file will take, found without building any of its objects.

use std::io::{self, BufRead, Read};

use tritpack_ternary::{Extent, ReadAt, Result};

/// The most that the parser holds for one opcode: a slot in a stack that doubles, and a copy.
const OPCODE_BYTES: u64 = 384;
/// The parser holds a string in the pickle, on its stack and in its memo.
const STRING_COPIES: u64 = 3;
/// Two archives are open at once, and each takes about eight times its directory's size.
const DIRECTORY_COPIES: u64 = 16;
/// A file from before PyTorch 1.6 starts with five pickles, and any other has one.
const PICKLES: usize = 5;

/// An upper bound on the memory for the pickles that `stream` starts with, as far as they are valid.
pub(super) fn of_pickles(stream: &mut impl BufRead) -> u64 {
    let mut memory = 0_u64;
    let mut ended = 0;
    while ended < PICKLES
        && let Ok((opcode, argument_bytes)) = skip_opcode(stream)
    {
        memory += OPCODE_BYTES + STRING_COPIES * argument_bytes;
        ended += usize::from(opcode == b'.');
    }
    memory
}

/// The next opcode and the size of its argument, as Python's `pickletools` lists them.
fn skip_opcode(stream: &mut impl BufRead) -> io::Result<(u8, u64)> {
    let mut number = |bytes: usize| {
        let mut buffer = [0; 8];
        stream.read_exact(&mut buffer[..bytes]).map(|()| u64::from_le_bytes(buffer))
    };
    let opcode = number(1)? as u8;
    let bytes = match opcode {
        b'K' | b'h' | b'q' | 0x80 | 0x82 => 1,
        b'M' | 0x83 => 2,
        b'J' | b'j' | b'r' | 0x84 => 4,
        b'G' | 0x95 => 8,
        b'C' | b'U' | 0x8a | 0x8c => number(1)?,
        b'B' | b'T' | b'X' | 0x8b => number(4)?,
        0x8d | 0x8e | 0x96 => number(8)?,
        b'F' | b'I' | b'L' | b'P' | b'S' | b'V' | b'g' | b'p' => {
            return Ok((opcode, stream.skip_until(b'\n')? as u64));
        }
        b'c' | b'i' => {
            return Ok((opcode, (stream.skip_until(b'\n')? + stream.skip_until(b'\n')?) as u64));
        }
        b'('
        | b')'
        | b'.'
        | b'0'..=b'2'
        | b'N'
        | b'Q'
        | b'R'
        | b']'
        | b'a'
        | b'b'
        | b'd'
        | b'e' => 0,
        b'l'
        | b'o'
        | b's'
        | b't'
        | b'u'
        | b'}'
        | 0x81
        | 0x85..=0x89
        | 0x8f..=0x94
        | 0x97
        | 0x98 => 0,
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    if bytes == 0 {
        return Ok((opcode, 0));
    }
    Ok((opcode, io::copy(&mut stream.take(bytes), &mut io::sink())?))
}

/// An upper bound on the memory for the directory of a zip archive, whose end states its size.
pub(super) fn of_directory(file: &Extent) -> Result<u64> {
    // The two records that end an archive, and the longest comment.
    const END_BYTES: u64 = 100 + (1 << 16);
    let start = file.size().saturating_sub(END_BYTES);
    let mut end = vec![0; (file.size() - start) as usize];
    file.read_at(start, &mut end)?;
    let field = |mark: &[u8], offset: usize| {
        end.get(end.windows(4).rposition(|bytes| bytes == mark)? + offset..)
    };
    let wide =
        field(b"PK\x06\x06", 40).and_then(<[u8]>::first_chunk).map(|&b| u64::from_le_bytes(b));
    let narrow =
        field(b"PK\x05\x06", 12).and_then(<[u8]>::first_chunk).map(|&b| u32::from_le_bytes(b));
    let size = wide.or(narrow.map(u64::from)).filter(|&size| size <= file.size());
    Ok(size.unwrap_or(0) * DIRECTORY_COPIES)
}
