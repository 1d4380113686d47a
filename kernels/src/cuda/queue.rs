//! Launches, held back until a result is wanted, so that a run of them can be recognized.
//!
//! A token is some 150 kernels of a few microseconds each, fewer than the host needs to launch one.
//! When a run equals the last, it is captured as a graph and from then on replayed in one call.
//! Anything that changes a launch, such as a buffer that grew, simply makes it a different run.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUfunction_attribute::*};
use cudarc::driver::{CudaFunction, CudaGraph, CudaModule, CudaStream, DriverError};
use cudarc::nvrtc::Ptx;

use super::Card;
use super::abi::Launch;

type Result<T> = std::result::Result<T, DriverError>;

const PTX: &str = include_str!("../../cuda/kernels.ptx");

/// The PTX is for sm_80. What later cards add is in it as comments, marked with their target.
/// `scripts/build-ptx --check` makes the same replacements, and assembles the results.
fn ptx_for(card: &Card) -> Ptx {
    let raised = |target: &str| {
        PTX.replacen(".target sm_80", &format!(".target {target}"), 1).replace("//sm_90 ", "")
    };
    Ptx::from_src(match (card.is_hopper(), card.overlaps_kernels()) {
        (true, _) => raised("sm_90a").replace("//sm_90a ", ""),
        (_, true) => raised("sm_90"),
        _ => PTX.to_owned(),
    })
}

struct Graph(CudaGraph);

// SAFETY: a graph may be used from any thread, one at a time, which `&mut Queue` ensures.
unsafe impl Send for Graph {}

pub(super) struct Queue {
    stream: Arc<CudaStream>,
    card: Card,
    /// Compiled by the driver at the first launch, and cached by it on disk.
    module: Option<Arc<CudaModule>>,
    functions: HashMap<&'static str, CudaFunction>,
    pending: Vec<Launch>,
    last: Vec<Launch>,
    replay: Option<Graph>,
}

impl Queue {
    pub fn new(stream: &Arc<CudaStream>, card: &Card) -> Self {
        Self {
            stream: stream.clone(),
            card: card.clone(),
            module: None,
            functions: HashMap::new(),
            pending: Vec::new(),
            last: Vec::new(),
            replay: None,
        }
    }

    pub fn push(&mut self, launch: Launch) {
        self.pending.push(launch);
    }

    /// Hands the pending launches to the device.
    pub fn submit(&mut self) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        let run = mem::take(&mut self.pending);
        if run.is_empty() {
            return Ok(());
        }
        if run != self.last {
            run.iter().try_for_each(|launch| self.load(launch.kernel))?;
            (self.last, self.replay) = (run, None);
            return self.launch_last();
        }
        if self.replay.is_none() {
            self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
            let launched = self.launch_last();
            self.replay = self.stream.end_capture(sys::CUgraphInstantiate_flags(0))?.map(Graph);
            launched?;
        }
        self.replay.iter().try_for_each(|graph| graph.0.launch())
    }

    fn load(&mut self, kernel: &'static str) -> Result<()> {
        if self.functions.contains_key(kernel) {
            return Ok(());
        }
        let module = match &mut self.module {
            Some(module) => module,
            none => none.insert(self.stream.context().load_module(ptx_for(&self.card))?),
        };
        let function = module.load_function(kernel)?;
        let dynamic = self.card.shared_bytes as i32 - function.shared_size_bytes()?;
        function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)?;
        // Kernels can only share a processor if they agree on how much of its cache is set aside.
        function.set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        self.functions.insert(kernel, function);
        Ok(())
    }

    fn launch_last(&self) -> Result<()> {
        // The first waits for everything before it, which the others may therefore read early.
        self.last
            .iter()
            .enumerate()
            .try_for_each(|(i, launch)| self.launch(launch, self.card.overlaps_kernels() && i > 0))
    }

    fn launch(&self, launch: &Launch, early: bool) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.stream.cu_stream(),
            attrs: &mut overlap,
            numAttrs: early.into(),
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
