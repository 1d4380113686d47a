//! An open device, its memory and its failures.

use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use bytesize::ByteSize;
use tritpack_ternary::{Code, Error, Result};
use wgpu::wgt::PollType;
use wgpu::{BufferUsages, Features};

use super::Adapter;
use super::kernel::Launch;
use super::queue::Queue;
use crate::gpu::out_of_memory;

/// The bytes of every value that a kernel reads or writes.
pub(super) const WORD: usize = 4;

/// The multiply-adds of one dispatch, and of one submission. Windows resets a card that is busy
/// with either for two seconds, and these take half a second at a mere 17 G in a second.
const MOST_WORK: usize = 1 << 33;

/// A fast card gets so many times that work, which takes half a second at 270 G in a second. With
/// the smaller amount an H100 idles for an eighth of a prompt's time, between the submissions.
const FAST_CARD_FACTOR: usize = 16;

/// A wait for the card does not sleep until this has passed. On an H200's host, a thread that had
/// slept took twice as long to record the next token.
const SPIN_TIMEOUT: Duration = Duration::from_millis(3);

/// Every buffer has at least this many bytes, which is the largest element that a kernel binds.
const SMALLEST_BUFFER: usize = 32;

/// What is used of an adapter. Tests ask for less than it has, to stand in for other adapters.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Whether sums over a workgroup go through subgroups.
    pub uses_subgroups: bool,
    /// The size of the largest buffer.
    pub binding_bytes: usize,
    /// The most threads in a workgroup.
    pub workgroup_threads: usize,
    /// The most memory that they share.
    pub workgroup_bytes: usize,
    /// The most multiply-adds in a dispatch.
    pub work: usize,
}

impl Limits {
    /// All that an adapter has.
    pub fn of(adapter: &Adapter) -> Self {
        let limits = adapter.raw.limits();
        let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        Self {
            uses_subgroups: adapter.raw.features().contains(Features::SUBGROUP),
            binding_bytes: binding_bytes as usize / SMALLEST_BUFFER * SMALLEST_BUFFER,
            workgroup_threads: threads as usize,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            work: MOST_WORK * if adapter.is_fast() { FAST_CARD_FACTOR } else { 1 },
        }
    }
}

fn failure(adapter: &Adapter, what: impl Display) -> Error {
    let hint = "try again, update the GPU's driver, or use --device cpu";
    Error::fault(Code::Device, format!("{} {what}", adapter.name()), hint)
}

fn translate(adapter: &Adapter, error: &wgpu::Error) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } => {
            out_of_memory(format!("the work does not fit in the memory of {}", adapter.name()))
        }
        _ => {
            let lines = error.to_string();
            let line = lines.split_whitespace().collect::<Vec<_>>().join(" ");
            failure(adapter, format_args!("failed: {line}"))
        }
    }
}

/// The chosen adapter, with one queue of work. Clones share it.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    adapter: &'static Adapter,
    limits: Limits,
    device: wgpu::Device,
    queue: Mutex<Queue>,
    /// What results are read through.
    staging: Mutex<Option<wgpu::Buffer>>,
    /// The first failure of queued work. No result is trusted after it.
    failure: Arc<OnceLock<Error>>,
}

impl Handle {
    /// Opens the [chosen](Adapter::chosen) adapter.
    pub fn open() -> Result<Self> {
        let adapter = Adapter::chosen()?;
        Self::with_limits(adapter, Limits::of(adapter))
    }

    /// Opens an adapter, and stays within `limits`.
    pub fn with_limits(adapter: &'static Adapter, limits: Limits) -> Result<Self> {
        let mut required_features = Features::IMMEDIATES;
        required_features.set(Features::SUBGROUP, limits.uses_subgroups);
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: adapter.raw.limits(),
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.raw.request_device(&descriptor))
            .map_err(|cause| failure(adapter, format_args!("cannot be opened: {cause}")))?;
        let first_failure = Arc::new(OnceLock::new());
        let on_error = first_failure.clone();
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| translate(adapter, &error));
        }));
        let on_loss = first_failure.clone();
        device.set_device_lost_callback(move |_, _| {
            on_loss.get_or_init(|| failure(adapter, "was lost: it was reset or removed"));
        });
        Ok(Self(Arc::new(Shared {
            adapter,
            limits,
            queue: Mutex::new(Queue::new(device.clone(), queue, limits.work)),
            device,
            staging: Mutex::default(),
            failure: first_failure,
        })))
    }

    /// The adapter that was opened.
    pub fn adapter(&self) -> &'static Adapter {
        self.0.adapter
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// The most words that a buffer may have.
    pub fn buffer_words(&self) -> usize {
        self.0.limits.binding_bytes / WORD
    }

    /// How many items one dispatch may take, if each costs `work`. It is at least one.
    pub(super) fn items_per_dispatch(&self, work: usize) -> usize {
        (self.0.limits.work / work).max(1)
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self) -> Result<()> {
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// A failure here leaves the device as it was.
    fn allocate(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let Shared { adapter, device, .. } = &*self.0;
        let scope = device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let size = bytes as u64;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let buffer = device.create_buffer(&descriptor);
        match pollster::block_on(scope.pop()) {
            Some(error) => Err(translate(adapter, &error)),
            None => self.check().map(|()| buffer),
        }
    }

    /// A buffer of zeros.
    pub fn buffer(&self, words: usize) -> Result<Buffer> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        if words > self.buffer_words() {
            let size = |words: usize| ByteSize(words.saturating_mul(WORD) as u64).display().iec();
            return Err(out_of_memory(format!(
                "a buffer of {} is needed, and {} binds at most {}",
                size(words),
                self.adapter().name(),
                size(self.buffer_words())
            )));
        }
        let bytes = (words.max(1) * WORD).next_multiple_of(SMALLEST_BUFFER);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let raw = self.allocate(bytes, usage)?;
        Ok(Buffer { handle: self.clone(), raw, id: IDS.fetch_add(1, Relaxed) })
    }

    /// A buffer with these values, each of which is whole words.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer> {
        let mut buffer = self.buffer(size_of_val(values) / WORD)?;
        buffer.write(values).map(|()| buffer)
    }

    pub(super) fn launch(&self, launch: Launch) {
        self.queue().launch(&launch);
    }

    /// Waits for all work that has been queued.
    pub fn finish(&self) -> Result<()> {
        self.queue().flush();
        // `Device::poll` would panic where this reports that the device is lost.
        let device = self.0.device.as_core().expect("native devices are wgpu-core's");
        let is_busy = || device.poll(PollType::Poll).is_ok_and(|status| !status.is_queue_empty());
        let start = Instant::now();
        while !self.adapter().is_software() && start.elapsed() < SPIN_TIMEOUT && is_busy() {}
        let outcome = device.poll(PollType::wait_indefinitely());
        self.check()?;
        outcome.map(drop).map_err(|cause| failure(self.adapter(), format_args!("failed: {cause}")))
    }

    /// Fills each slice from the start of its buffer, with one wait for all queued work.
    pub fn read(&self, reads: &mut [(&Buffer, &mut [u8])]) -> Result<()> {
        let total: usize = reads.iter().map(|(_, bytes)| bytes.len()).sum();
        let mut kept = self.0.staging.lock().unwrap_or_else(PoisonError::into_inner);
        let staging = match kept.take().filter(|buffer| buffer.size() >= total as u64) {
            Some(buffer) => buffer,
            None => self.allocate(total, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
        };
        let mut queue = self.queue();
        let mut end = 0;
        for (buffer, bytes) in reads.iter() {
            let size = bytes.len() as u64;
            queue.encoder().copy_buffer_to_buffer(&buffer.raw, 0, &staging, end, size);
            end += size;
        }
        queue.encoder().map_buffer_on_submit(&staging, wgpu::MapMode::Read, ..end, drop);
        drop(queue);
        self.finish()?;
        let mapped = staging.get_mapped_range(..end);
        let mapped =
            mapped.map_err(|cause| failure(self.adapter(), format_args!("failed: {cause}")))?;
        let mut rest = &mapped[..];
        for (_, bytes) in reads {
            bytes.copy_from_slice(rest.split_off(..bytes.len()).expect("each slice was copied"));
        }
        drop(mapped);
        staging.unmap();
        *kept = Some(staging);
        Ok(())
    }

    /// Loses the device, as a reset of the card would.
    pub fn lose(&self) {
        self.0.device.destroy();
    }
}

/// Memory on the device, counted in words of four bytes.
pub struct Buffer {
    handle: Handle,
    pub(super) raw: wgpu::Buffer,
    pub(super) id: u64,
}

impl Buffer {
    /// The memory that it takes.
    pub fn bytes(&self) -> u64 {
        self.raw.size()
    }

    /// Makes room for `words`. If it has to grow for that, its content is lost.
    pub fn reserve(&mut self, words: usize) -> Result<()> {
        if self.bytes() < words.saturating_mul(WORD) as u64 {
            *self = self.handle.buffer(words)?;
        }
        Ok(())
    }

    /// Makes it start with these values.
    pub fn write<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.reserve(size_of_val(values) / WORD)?;
        self.handle.queue().write(&self.raw, bytemuck::cast_slice(values));
        self.handle.check()
    }

    /// Queues a filling with zeros.
    pub(super) fn clear(&mut self) {
        self.handle.queue().encoder().clear_buffer(&self.raw, 0, None);
    }

    /// Queues a copy of some `words` of another buffer, to this one from word `first` on.
    pub fn copy_from(&mut self, other: &Self, words: Range<usize>, first: usize) {
        let [from, to, size] = [words.start, first, words.len()].map(|words| (words * WORD) as u64);
        self.handle.queue().encoder().copy_buffer_to_buffer(&other.raw, from, &self.raw, to, size);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.handle.queue().forget(self.id);
    }
}
