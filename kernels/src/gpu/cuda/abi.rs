//! The structs and constants of `kernels/cuda/`, field for field. Their meaning is told there.

use bytemuck::{NoUninit, Pod, Zeroable};

use super::Card;

/// An address on the device. Zero is null.
pub type Address = u64;

pub const GROUP: usize = 128;
pub const TILE: usize = crate::gpu::stack::TILE;
pub const STEP: usize = 32;
pub const STEPS: usize = 8;
pub const RECORD_COLUMNS: usize = STEP * STEPS;
pub const TWO_BIT_RECORD: usize = 1024;
pub const WORKERS: usize = 512;
pub const WORKER_WARPS: usize = WORKERS / 32;
pub const EPILOGUE_THREADS: usize = 64;
pub const PLANE_BYTES: usize = 2;
pub const MAILBOX_SLOTS: usize = 4;
pub const MAILBOX_SLOT_BYTES: usize = 1 << 20;
pub const MOST_STAGES: usize = 16;
pub const STAGE_HEADER: usize = 128;
pub const QUERIES: usize = 8;
pub const LARGEST_HEAD: usize = 256;
pub const ROUND: usize = 16 * WORKER_WARPS;
pub const SPAN_RESULT_BYTES: usize = 32;
pub const ATTENTION_SCRATCH_BYTES: usize = 10 << 10;
pub const COUNTER_BYTES: usize = 2048;
pub const PASS_STEP_BYTES: usize = 32_704;
pub const SWEEP: usize = 512;
pub const SAMPLERS: usize = 1024;
pub const MOST_SEQUENCES: usize = 64;
pub const MOST_CHUNKS: usize = 16;
pub const ATTENTION_TILE: usize = 64;
pub const FUSED_BLOCK: usize = 1024;
/// The pairs of rows, and the jobs, of a block of `dense_few`.
pub const FEW: usize = 4;
pub const MOST_SPLITS: usize = 8;
pub const WARP_STAGES: usize = 3;
pub const MANY_TILES: usize = 2;
pub const MANY_JOBS: usize = 32;
pub const DELTA_TILE: usize = 8;
pub const DELTA_FACTOR_BYTES: usize = 544;
pub const DELTA_SCRATCH_BYTES: usize = 4752;
pub const DEFERRED_BYTES: usize = 3200;
pub const DELTA_SIZE: usize = 128;
pub const MOST_TAPS: usize = 4;
pub const DELTA_STATE: usize =
    DELTA_SIZE * DELTA_SIZE + (MOST_TAPS - 1) * 3 * DELTA_SIZE + DEFERRED_BYTES / 4;

/// Where C++ pads a struct to its alignment. Naming it lets a struct be compared as bytes.
type Padding = u32;

/// Each struct comes with its size in bytes, which `kernels.cu` asserts too.
macro_rules! structs {
    ($($name:ident, $bytes:literal { $($($field:ident),+: $type:ty;)+ })+) => {$(
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $($(pub $field: $type,)+)+ }
        const _: () = assert!(size_of::<$name>() == $bytes);

        impl Default for $name {
            fn default() -> Self {
                Self::zeroed()
            }
        }
    )+};
}

structs! {
    Divisor, 8 { value, inverse: u32; }
    Input, 40 {
        values, norm: Address; columns: u32; epsilon: f32; per_token: u32; jobs_per_row: Divisor;
        padding: Padding;
    }
    Output, 24 { values: Address; width, stride, finish: u32; factor: f32; }
    Ternary, 64 {
        records, starts, row_scales, scales, slots, step_groups: Address;
        tiles, records_per_tile, scale_bytes, half_scales: u32;
    }
    Rounded, 32 { codes, group_scales, token_scales: Address; codes_per_row, rows: u32; }
    Gemv, 192 {
        w: Ternary; input: Input; out: Output; experts: Address;
        jobs, least_tiles, larger_shares: u32;
        records_per_tile: Divisor;
        padding: Padding;
        rounded: Rounded;
    }
    Round, 80 { input: Input; rounded: Rounded; slots: Address; }
    RoundGroups, 128 { input: Input; rounded: Rounded; signs: Address; parts: Parts; }
    Expand, 88 { w: Ternary; two_bit: Address; first_record, records: u64; }
    Gemm, 160 {
        w: Ternary; rounded: Rounded; out: Output;
        queues, queue_lengths: Address;
        jobs, jobs_per_row, first_expert, splits, is_expanded, terms: u32;
    }
    Parts, 48 { sums: Address; out: Output; tiles, splits, jobs: u32; padding: Padding; }
    Dense, 32 { rows: Address; row_bytes: u64; tiles, columns, encoding: u32; padding: Padding; }
    Stage, 48 { input: Input; staged: Address; }
    DenseProduct, 80 { w: Dense; out: Output; staged, experts: Address; jobs, jobs_per_row: u32; }
    DenseFew, 104 { w: Dense; input: Input; out: Output; jobs, follows_gemm: u32; }
    DenseSmall, 96 { w: Dense; input: Input; out: Output; }
    EmbedDense, 64 { w: Dense; out: Output; tokens: Address; }
    EmbedTernary, 96 { w: Ternary; out: Output; tokens: Address; }
    Likeliest, 24 { logits, best: Address; vocabulary: u64; }
    Sample, 40 { logits, table, overflow, overflow_copy: Address; vocabulary: u64; }
    Attention, 104 {
        projected, out: Address;
        biases: [Address; 3];
        norms: [Address; 2];
        overflow: Address;
        layer, heads, kv_heads, head_size, stride, rope_width, adjacent, gated: u32;
        epsilon: f32;
        padding: Padding;
    }
    Cache, 56 {
        keys, values, frequencies: Address;
        position, first_row, capacity, window: u32;
        magnitude: f32;
        span_length, spans: u32;
        padding: Padding;
    }
    AttendOne, 3736 {
        shared: Attention; results, arrivals: Address; sets, sets_per_kv_head: Divisor;
        queries_per_kv_head, stage_rows, most_spans: u32;
        padding: Padding;
        caches: [Cache; MOST_SEQUENCES];
    }
    AttendEach, 3816 { all: AttendOne; parts: Parts; rounded: Rounded; }
    AttentionChunk, 64 { cache: Cache; tokens, first_tile: u32; }
    AttendMany, 1136 { shared: Attention; queries: Address; chunks: [AttentionChunk; MOST_CHUNKS]; }
    Mixture, 88 {
        scores, experts, shares, queues, queue_lengths, outputs: Address;
        out: Output;
        tokens, count, used: u32;
        padding: Padding;
    }
    Transform, 72 {
        input: Input; out, weights: Address; epsilon: f32; block, signs_last: u32; padding: Padding;
    }
    Gating, 32 { products: Address; out: Output; }
    DeltaSequence, 16 { state: Address; is_empty, first_row: u32; }
    DeltaLayer, 88 {
        projected, out, convolution, norm, decay_biases, decay_factors: Address;
        key_heads: Divisor;
        value_heads, key_size, value_size, taps, grouped_output: u32;
        epsilon, length_epsilon: f32;
        padding: Padding;
    }
    DeltaNet, 1112 { layer: DeltaLayer; sequences: [DeltaSequence; MOST_SEQUENCES]; }
    DeltaChunk, 24 { sequence: DeltaSequence; tokens, first_tile: u32; }
    DeltaPrompt, 488 {
        layer: DeltaLayer; prepared, factors: Address; chunks: [DeltaChunk; MOST_CHUNKS];
    }
    MailboxOffsets, 16 { input_offset, output_offset: i64; }
    Step, 40 {
        kind, ends_phase: u8;
        bytes, awaited_phases, first_block: u16;
        items, stale_bytes: u32;
        width: Divisor;
        offsets: MailboxOffsets;
    }
    // Its steps follow.
    Pass, 40 {
        counters, mailbox: Address;
        count, phases, scratch_bytes, stage_bytes, stages: u32;
        padding: Padding;
    }
    Probe, 16 { pieces, checksum: Address; }
}

impl From<usize> for Divisor {
    fn from(value: usize) -> Self {
        Self { value: value as u32, inverse: (1_u32 << 31).div_ceil(value as u32) }
    }
}

/// One call of a kernel.
pub struct Launch {
    pub kernel: &'static str,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    /// Whether the kernel needs a large L1 cache more than it needs to run beside its neighbours.
    pub needs_cache: bool,
    pub argument: Vec<u8>,
}

impl Launch {
    pub fn new(
        kernel: &'static str,
        grid: [usize; 3],
        threads: usize,
        argument: &impl NoUninit,
    ) -> Self {
        let argument = bytemuck::bytes_of(argument).to_vec();
        Self { kernel, grid, threads, shared_bytes: 0, needs_cache: false, argument }
    }

    /// Its argument, which must be a `T`.
    pub fn argument<T: Pod>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.argument)
    }

    pub fn with_shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Gives each block a processor to itself, if there are enough. Blocks that start early would
    /// share some and leave others idle, unless each takes more than half of the shared memory.
    pub fn spread_over(self, card: &Card) -> Self {
        let is_one_wave = self.grid.iter().product::<usize>() <= card.processors;
        let least = if is_one_wave { card.shared_bytes / 2 + 1024 } else { 0 };
        Self { shared_bytes: self.shared_bytes.max(least), ..self }
    }
}
