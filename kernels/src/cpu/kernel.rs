//! The instruction sets by name, and the choice among them at run time.

use std::sync::OnceLock;

use tritpack_ternary::{Code, Error, Result, text};

#[cfg(target_arch = "aarch64")]
use crate::cpu::isa::neon::Neon;
use crate::cpu::isa::scalar::Scalar;
use crate::cpu::isa::{Isa, Job};
#[cfg(target_arch = "x86_64")]
use crate::cpu::isa::{avx2::Avx2, avx512::Avx512};

/// Declares the kernels, slowest first. A row has the architecture, a variant for `Set`, the name
/// that users give, and the type that implements [`Isa`].
macro_rules! kernels {
    ($($target:literal $variant:ident $name:literal: $isa:ty,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        enum Set {
            Scalar,
            $(#[cfg(target_arch = $target)] $variant($isa),)*
        }

        impl Kernel {
            /// The name of every kernel, whether or not this CPU runs it.
            pub const NAMES: &[&str] = &["scalar", $($name),*];

            /// The kernels that this CPU has the instructions for, slowest first.
            pub fn detected() -> Vec<Self> {
                let sets = [
                    Some(Set::Scalar),
                    $(#[cfg(target_arch = $target)] <$isa>::detect().map(Set::$variant),)*
                ];
                sets.into_iter().flatten().map(Self).collect()
            }

            /// The kernel's name.
            pub fn name(self) -> &'static str {
                match self.0 {
                    Set::Scalar => "scalar",
                    $(#[cfg(target_arch = $target)] Set::$variant(_) => $name,)*
                }
            }

            pub(crate) fn prefers_tables(self) -> bool {
                match self.0 {
                    Set::Scalar => Scalar::PREFERS_TABLES,
                    $(#[cfg(target_arch = $target)] Set::$variant(_) => <$isa>::PREFERS_TABLES,)*
                }
            }

            /// Whether it has the registers to multiply a batch of any size as it reads the weights.
            pub fn is_wide(self) -> bool {
                match self.0 {
                    Set::Scalar => Scalar::WIDE,
                    $(#[cfg(target_arch = $target)] Set::$variant(_) => <$isa>::WIDE,)*
                }
            }

            /// Does `job` in code that is compiled for this kernel's instruction set.
            pub(crate) fn run<J: Job>(self, job: J) -> J::Output {
                match self.0 {
                    Set::Scalar => Scalar.enter(job),
                    $(#[cfg(target_arch = $target)] Set::$variant(isa) => isa.enter(job),)*
                }
            }
        }
    };
}

kernels! {
    "x86_64" Avx2 "avx2": Avx2<false>,
    "x86_64" AvxVnni "avx-vnni": Avx2<true>,
    "x86_64" Avx512 "avx512": Avx512<false>,
    "x86_64" Avx512Zen5 "avx512-zen5": Avx512<true>,
    "aarch64" Neon "neon": Neon,
}

/// The products for one instruction set, which this CPU is known to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(Set);

impl Kernel {
    /// The fastest kernel that gives the right sums on this CPU.
    pub fn best() -> Self {
        static BEST: OnceLock<Kernel> = OnceLock::new();
        *BEST.get_or_init(|| {
            let mut fastest_first = Self::detected().into_iter().rev();
            let correct = fastest_first.find(|&kernel| crate::cpu::exact::self_check(kernel));
            correct.unwrap_or(Self(Set::Scalar))
        })
    }

    /// The kernel called `name`, if this CPU runs it.
    pub fn named(name: &str) -> Result<Self> {
        let detected = Self::detected();
        let found =
            detected.iter().copied().find(|kernel| kernel.name().eq_ignore_ascii_case(name));
        let hint = format!("use {}", text::list(detected.iter().map(|kernel| kernel.name()), "or"));
        match found {
            Some(kernel) if crate::cpu::exact::self_check(kernel) => Ok(kernel),
            Some(_) => {
                Err(Error::fault(Code::Kernel, format!("`{name}` failed its self-check"), hint))
            }
            None => Err(Error::usage(format!("this CPU runs no kernel called `{name}`"), hint)),
        }
    }
}
