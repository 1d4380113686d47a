//! Decodes ternary models on any device and number of ranks, and schedules many texts on one.
//!
//! This crate is internal. The supported interface is the `tritpack` crate.
#![forbid(unsafe_code)]

pub mod steps;

mod backend;
mod batch;
mod cpu;
mod decoder;
mod division;
mod gpu;
mod loading;
mod pass_sizes;
mod perplexity;
mod pipeline;
mod ranks;
mod rope;
mod runner;
mod sampler;
mod scheduler;
mod score;
mod settings;
mod shard;
mod system;
mod trace;

pub use backend::Footprint;
pub use batch::{Batch, Sequence, Snapshot, Wanted};
pub use decoder::Decoder;
pub use division::{Split, Task};
pub use perplexity::{perplexity, windows};
pub use pipeline::Pending;
pub use ranks::{Ranks, Traffic, launch};
pub use rope::RopeClass;
pub use runner::{Runner, check_length, quick_digest};
pub use sampler::{Sampler, Sampling};
pub use scheduler::{Capacity, Choice, Event, Finish, Prompt, Request, Scheduler, Size};
pub use score::{Divergence, Surprise, likeliest, log_total};
pub use settings::{Device, Settings, check_device};
pub use system::processor_name;
pub use trace::{Output, Record, Rounding};
pub use tritpack_kernels::sample::{self, Score};
