//! Launches, held back until a result is wanted, so that their steps can be joined into passes.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUfunction_attribute::*};
use cudarc::driver::{CudaFunction, CudaModule, CudaSlice, CudaStream, DevicePtr, DriverError};
use cudarc::nvrtc::Ptx;

use super::Card;
use super::abi::{COUNTER_BYTES, Launch, MAILBOX_SLOT_BYTES, MAILBOX_SLOTS};
use super::pass::{Pass, PassSyncMemory, Planned, plan};
use super::ptx;
use super::step::Work;

type Result<T> = std::result::Result<T, DriverError>;

/// How a kernel stands to the others on the device.
#[derive(Clone, Copy)]
enum Start {
    /// It begins when all before it have ended.
    InOrder,
    /// It may begin while the one before still runs. See `device.cuh`.
    Early,
    /// As `InOrder`, and all its blocks are resident at once.
    Together,
}

pub(super) struct Queue {
    stream: Arc<CudaStream>,
    card: Card,
    /// Compiled by the driver when it is first needed, and cached by it on disk.
    module: Option<Arc<CudaModule>>,
    functions: HashMap<&'static str, CudaFunction>,
    pending: Vec<Work>,
    /// How the next kernel starts, unless it is a pass.
    next_start: Start,
    /// The counters and the mailbox of [`PassSyncMemory`], once a pass has needed them.
    sync_memory: Option<[CudaSlice<u8>; 2]>,
    /// Whether the device has yet to refuse a pass. One that is shared or partitioned may.
    has_room_for_passes: bool,
}

impl Queue {
    pub fn new(stream: &Arc<CudaStream>, card: &Card) -> Self {
        Self {
            stream: stream.clone(),
            card: card.clone(),
            module: None,
            functions: HashMap::new(),
            pending: Vec::new(),
            next_start: Start::InOrder,
            sync_memory: None,
            has_room_for_passes: true,
        }
    }

    pub fn push(&mut self, work: Work) {
        self.pending.push(work);
    }

    pub fn let_next_overlap(&mut self) {
        self.pending.last_mut().into_iter().for_each(Work::let_next_overlap);
    }

    /// Takes the last launch back, if the device has not been given it and it `is_wanted`.
    pub fn withdraw(&mut self, is_wanted: impl FnOnce(&Launch) -> bool) -> Option<Launch> {
        match self.pending.pop_if(|last| matches!(last, Work::Launch(own) if is_wanted(own)))? {
            Work::Launch(launch) => Some(launch),
            Work::Step(_) => None,
        }
    }

    /// Hands the pending launches to the device.
    pub fn submit(&mut self) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        for planned in plan(mem::take(&mut self.pending), &self.card) {
            let start = mem::replace(&mut self.next_start, Start::InOrder);
            match planned {
                Planned::Launch(launch) => {
                    self.launch(&launch, start)?;
                    if self.card.overlaps_kernels() {
                        self.next_start = Start::Early;
                    }
                }
                Planned::Pass(pass) => self.launch_pass(pass)?,
            }
        }
        Ok(())
    }

    /// The same, before other work goes to the stream. The next kernel then waits for everything
    /// before it, which later ones may therefore read early.
    pub fn drain(&mut self) -> Result<()> {
        let outcome = self.submit();
        self.next_start = Start::InOrder;
        outcome
    }

    pub fn module(&mut self) -> Result<&Arc<CudaModule>> {
        Ok(match &mut self.module {
            Some(module) => module,
            none => {
                let text = Ptx::from_src(ptx::for_card(&self.card));
                none.insert(self.stream.context().load_module(text)?)
            }
        })
    }

    fn load(&mut self, launch: &Launch) -> Result<()> {
        let kernel = launch.kernel;
        if self.functions.contains_key(kernel) {
            return Ok(());
        }
        let function = self.module()?.load_function(kernel)?;
        let dynamic = self.card.shared_bytes as i32 - function.shared_size_bytes()?;
        function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)?;
        // Kernels can only share a processor if they agree on how much of its cache is set aside.
        let percent = if launch.needs_cache { 0 } else { 100 };
        function.set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent)?;
        self.functions.insert(kernel, function);
        Ok(())
    }

    fn sync_memory(&mut self) -> Result<PassSyncMemory> {
        let memory = match &mut self.sync_memory {
            Some(memory) => memory,
            none => {
                let counters = self.stream.alloc_zeros(COUNTER_BYTES)?;
                let empty_slots = vec![u8::MAX; MAILBOX_SLOTS * MAILBOX_SLOT_BYTES];
                none.insert([counters, self.stream.clone_htod(&empty_slots)?])
            }
        };
        let [counters, mailbox] = memory.each_ref().map(|own| own.device_ptr(&self.stream).0);
        Ok(PassSyncMemory { counters, mailbox })
    }

    /// Where the blocks cannot all be resident, each step becomes a kernel, and none waits.
    fn launch_pass(&mut self, pass: Pass) -> Result<()> {
        let sync_memory = self.sync_memory()?;
        if self.has_room_for_passes && pass.waits() {
            match self.launch(&pass.launch(&self.card, sync_memory), Start::Together) {
                Err(DriverError(sys::CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)) => {
                    self.has_room_for_passes = false;
                }
                outcome => return outcome,
            }
        }
        pass.singly()
            .try_for_each(|step| self.launch(&step.launch(&self.card, sync_memory), Start::InOrder))
    }

    fn launch(&mut self, launch: &Launch, start: Start) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        self.load(launch)?;
        let (id, value) = match start {
            Start::Together => {
                (CU_LAUNCH_ATTRIBUTE_COOPERATIVE, sys::CUlaunchAttributeValue { cooperative: 1 })
            }
            Start::InOrder | Start::Early => (
                CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            ),
        };
        let mut attribute = sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.stream.cu_stream(),
            attrs: &mut attribute,
            numAttrs: (!matches!(start, Start::InOrder)).into(),
        };
        // `CU_LAUNCH_PARAM_BUFFER_POINTER`, `_BUFFER_SIZE` and `_END`, from `cuda.h`.
        let size = launch.argument.len();
        let mut extra: [*mut c_void; 5] = [
            ptr::without_provenance_mut(1),
            launch.argument.as_ptr().cast_mut().cast(),
            ptr::without_provenance_mut(2),
            ptr::from_ref(&size).cast_mut().cast(),
            ptr::null_mut(),
        ];
        let function = self.functions[launch.kernel].cu_function();
        // SAFETY: the driver copies `size` bytes before it returns. The addresses in them are spans
        // of buffers, checked by `Buffer::span`, and a buffer submits the queue before it is freed.
        unsafe { sys::cuLaunchKernelEx(&config, function, ptr::null_mut(), extra.as_mut_ptr()) }
            .result()
    }
}
