//! The card and its memory, through a driver that is looked for at run time.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use bytesize::ByteSize;
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, result};
use tritpack_ternary::{Band, Code, Error, Result};

use super::abi::{Address, Launch};
use super::queue::Queue;
use super::step::Work;
use crate::gpu::out_of_memory;

/// The CUDA version of the compiler that `scripts/build-ptx` pins, as the driver counts them.
const OLDEST_DRIVER: i32 = 12_040;
/// The first cards with asynchronous copies and the tensor-core shapes that the kernels use.
const OLDEST_CARD: (usize, usize) = (8, 0);

const OR_CPU: &str = "or use --device cpu";

/// What is known of a card.
#[derive(Clone, Debug)]
pub struct Card {
    /// Its number among the cards that this process sees.
    pub ordinal: usize,
    /// Its name, such as `NVIDIA H200`.
    pub name: String,
    /// Its compute capability.
    pub capability: (usize, usize),
    /// Its streaming multiprocessors.
    pub processors: usize,
    /// The most shared memory that a block may have.
    pub shared_bytes: usize,
    /// How many bytes of BITCOS experts a GEMM expands at a time, unless one alone is larger.
    pub expansion_bytes: usize,
}

impl Card {
    /// Whether a kernel may start before the last has ended. See `device.cuh`.
    pub(super) fn overlaps_kernels(&self) -> bool {
        self.capability >= (9, 0)
    }

    /// The most shared memory that a pass leaves to its steps. The rest is for weights.
    pub(super) fn scratch_bytes(&self) -> usize {
        if self.shared_bytes >= 160 << 10 { 48 << 10 } else { 36 << 10 }
    }

    /// Whether its tensor cores multiply single bits, which later cards only emulate.
    pub(super) fn multiplies_bits(&self) -> bool {
        self.capability <= (9, 0)
    }

    /// Whether it has the products of `hopper.cuh`, which later cards lack again.
    pub(super) fn is_hopper(&self) -> bool {
        self.capability == (9, 0)
    }
}

fn old_driver(found: &str) -> Error {
    let message =
        format!("the NVIDIA driver is too old: it supports {found}, and CUDA 12.4 is needed");
    Error::fault(Code::OldDriver, message, format!("install driver 550 or later, {OR_CPU}"))
}

fn fault(cause: DriverError) -> Error {
    match cause.0 {
        CUresult::CUDA_ERROR_NO_DEVICE => {
            let hint = format!("check `nvidia-smi` and CUDA_VISIBLE_DEVICES, {OR_CPU}");
            Error::fault(Code::NoDevice, "the NVIDIA driver finds no CUDA device", hint)
        }
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => old_driver("only older PTX"),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            out_of_memory("the work does not fit in the card's memory".into())
        }
        code => {
            let hint = format!("check `nvidia-smi` and try again, {OR_CPU}");
            Error::fault(Code::Device, format!("the CUDA driver failed with {code:?}"), hint)
        }
    }
}

/// Describes the first device, or says what is missing, without opening it.
pub fn find_card() -> Result<Card> {
    card_in_turn(0)
}

/// It asks only what every driver can answer, because cudarc panics over a missing symbol.
fn card_in_turn(turn: usize) -> Result<Card> {
    // SAFETY: this loads NVIDIA's library, whose initializers ask nothing of the process.
    if !unsafe { sys::is_culib_present() } {
        let hint = format!("install NVIDIA's driver (no toolkit is needed), {OR_CPU}");
        return Err(Error::fault(
            Code::NoDriver,
            "no NVIDIA driver was found: libcuda cannot be loaded",
            hint,
        ));
    }
    let mut version = 0;
    // SAFETY: the call writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(fault)?;
    if version < OLDEST_DRIVER {
        return Err(old_driver(&format!("CUDA {}.{}", version / 1000, version % 1000 / 10)));
    }
    let describe = || {
        result::init()?;
        let ordinal = turn % result::device::get_count()?.max(1) as usize;
        let device = result::device::get(ordinal as i32)?;
        // SAFETY: the driver has just given out this device.
        let ask = |what| unsafe { result::device::get_attribute(device, what) }.map(|n| n as usize);
        Ok(Card {
            ordinal,
            name: result::device::get_name(device)?,
            capability: (
                ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            processors: ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            expansion_bytes: 64 << 20,
        })
    };
    let card = describe().map_err(fault)?;
    if card.capability < OLDEST_CARD {
        let (name, (major, minor)) = (&card.name, card.capability);
        let message = format!(
            "the {name} is too old: its compute capability is {major}.{minor}, and 8.0 is needed"
        );
        let hint = format!("choose an Ampere or newer card with CUDA_VISIBLE_DEVICES, {OR_CPU}");
        return Err(Error::fault(Code::OldDevice, message, hint));
    }
    Ok(card)
}

/// A context on a CUDA device, with one stream of work. Clones share it.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    card: Card,
    stream: Arc<CudaStream>,
    queue: Mutex<Queue>,
}

impl Handle {
    /// Opens the first device, or says what is missing.
    pub fn open() -> Result<Self> {
        Self::open_in_turn(0)
    }

    /// The same for device number `turn`, counting round them.
    pub(super) fn open_in_turn(turn: usize) -> Result<Self> {
        Self::open_card(card_in_turn(turn)?)
    }

    /// Opens the device as if it were `card`. Tests so stand in for other cards.
    pub fn open_card(card: Card) -> Result<Self> {
        let context = CudaContext::new(card.ordinal).map_err(fault)?;
        // SAFETY: the events only order one stream after another, and we use one.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().map_err(fault)?;
        let queue = Mutex::new(Queue::new(&stream, &card));
        Ok(Self(Arc::new(Shared { card, stream, queue })))
    }

    /// The card.
    pub fn card(&self) -> &Card {
        &self.0.card
    }

    /// The bytes of the card's memory that no process has taken.
    pub fn free_bytes(&self) -> Result<u64> {
        self.finish()?;
        Ok(result::mem_get_info().map_err(fault)?.0 as u64)
    }

    /// Refuses `what` if it needs more than is free, before any time is spent on it.
    pub fn require(&self, what: impl std::fmt::Display, bytes: u64) -> Result<()> {
        let name = &self.card().name;
        let free = self.free_bytes()?;
        if bytes <= free {
            return Ok(());
        }
        let needed = ByteSize(bytes).display().si();
        let free = ByteSize(free).display().si();
        Err(out_of_memory(format!(
            "{what} does not fit: it needs {needed}, and the {name} has {free} free"
        )))
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn launch(&self, work: impl Into<Work>) {
        self.queue().push(work.into());
    }

    /// Says that the next launch neither reads nor overwrites anything of the last one's.
    pub(super) fn let_next_overlap(&self) {
        self.queue().let_next_overlap();
    }

    /// Takes the last launch back if it still waits and `is_wanted`, for a caller that will see to
    /// its work.
    pub(super) fn withdraw(&self, is_wanted: impl FnOnce(&Launch) -> bool) -> Option<Launch> {
        self.queue().withdraw(is_wanted)
    }

    /// Has the device begin on the work so far, which it otherwise does when a result is wanted.
    pub(super) fn start(&self) -> Result<()> {
        self.queue().submit().map_err(fault)
    }

    /// Has the driver compile the kernels, or fetch them from its cache.
    pub(super) fn compile(&self) -> Result<()> {
        self.queue().module().map(drop).map_err(fault)
    }

    /// Lends the stream, after all launches so far. No other thread can launch meanwhile.
    pub(super) fn with_stream<R>(
        &self,
        work: impl FnOnce(&Arc<CudaStream>) -> Result<R, DriverError>,
    ) -> Result<R> {
        let mut queue = self.queue();
        queue.drain().and_then(|()| work(&self.0.stream)).map_err(fault)
    }

    /// Waits for all work so far.
    pub fn finish(&self) -> Result<()> {
        self.with_stream(|stream| stream.synchronize())
    }

    /// The seconds that the device takes for what `work` queues.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        let mark = || {
            self.with_stream(|stream| {
                stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))
            })
        };
        let start = mark()?;
        work()?;
        Ok(f64::from(start.elapsed_ms(&mark()?).map_err(fault)?) / 1000.0)
    }

    /// An empty buffer, which grows when it is written to.
    pub fn buffer<T>(&self) -> Buffer<T> {
        Buffer { handle: self.clone(), memory: None, address: 0, len: 0, item: PhantomData }
    }

    /// Room for `bytes`, which are zeros until they are filled.
    pub(super) fn appender(&self, bytes: usize) -> Result<Appender> {
        let mut buffer = self.buffer();
        buffer.reserve(bytes)?;
        Ok(Appender { buffer, filled: 0, joined: Vec::new() })
    }

    /// A buffer with a copy of `values`.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.buffer();
        buffer.write(values)?;
        Ok(buffer)
    }
}

/// A buffer that is filled from its start, a part at a time.
pub(super) struct Appender {
    pub buffer: Buffer<u8>,
    filled: usize,
    /// The parts of one call, side by side, since a copy to the card costs as much as 100 kB do.
    joined: Vec<u8>,
}

impl Appender {
    pub fn append<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        self.joined.clear();
        parts.for_each(|part| self.joined.extend(part));
        let Buffer { memory: Some(memory), handle, len, .. } = &mut self.buffer else {
            return Ok(());
        };
        let place = self.filled..self.filled + self.joined.len();
        // The room is worked out from a survey of the same weights.
        if place.end > *len {
            return Err(Band::changed());
        }
        self.filled = place.end;
        handle.with_stream(|stream| stream.memcpy_htod(&self.joined, &mut memory.slice_mut(place)))
    }
}

/// An array in the device's memory. An empty one has the null address.
pub struct Buffer<T> {
    handle: Handle,
    memory: Option<CudaSlice<u8>>,
    address: Address,
    len: usize,
    item: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// The memory that it takes.
    pub fn bytes(&self) -> u64 {
        (self.len * size_of::<T>()) as u64
    }

    pub(super) fn address(&self) -> Address {
        self.address
    }

    /// The address of `len` items from `first` on, which must be there.
    pub(super) fn span(&self, first: usize, len: usize) -> Address {
        assert!(first + len <= self.len, "a kernel would overrun its buffer");
        self.address + (first * size_of::<T>()) as u64
    }

    /// The address of at least `len` items. If the buffer has to grow for that, all are zero.
    pub(super) fn reserve(&mut self, len: usize) -> Result<Address> {
        if len > self.len {
            self.handle.with_stream(|stream| {
                (self.memory, self.address, self.len) = (None, 0, 0);
                let memory = stream.alloc_zeros(len.saturating_mul(size_of::<T>()))?;
                (self.address, self.len) = (memory.device_ptr(stream).0, len);
                self.memory = Some(memory);
                Ok(())
            })?;
        }
        Ok(self.address)
    }

    /// Puts `values` at the start, and grows if it must.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        self.reserve(values.len())?;
        let Some(memory) = &mut self.memory else { return Ok(()) };
        self.handle
            .with_stream(|stream| stream.memcpy_htod(bytemuck::cast_slice::<T, u8>(values), memory))
    }

    /// Copies the items `source` of `other` to the places from `first` on, which must be there.
    pub(super) fn copy_from(
        &mut self,
        first: usize,
        other: &Self,
        source: Range<usize>,
    ) -> Result<()> {
        let (Some(to), Some(from)) = (&mut self.memory, &other.memory) else { return Ok(()) };
        let size = size_of::<T>();
        let from = from.slice(source.start * size..source.end * size);
        let mut to = to.slice_mut(first * size..(first + source.len()) * size);
        self.handle.with_stream(|stream| stream.memcpy_dtod(&from, &mut to))
    }

    /// Waits for all work so far, and fills `out` from the start.
    pub fn read(&self, out: &mut [T]) -> Result<()> {
        let out: &mut [u8] = bytemuck::cast_slice_mut(out);
        let Some(memory) = &self.memory else { return Ok(()) };
        self.handle.with_stream(|stream| {
            stream.memcpy_dtoh(&memory.slice(..out.len()), out)?;
            stream.synchronize()
        })
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // Queued launches may still name this memory. If they fail, the next read will say so.
        if let Some(memory) = self.memory.take() {
            let _ = self.handle.with_stream(|_| {
                drop(memory);
                Ok(())
            });
        }
    }
}
