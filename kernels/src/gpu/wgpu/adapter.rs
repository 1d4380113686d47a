//! Chooses among the adapters that the machine's drivers offer.

use std::sync::OnceLock;

use tritpack_ternary::{Code, Error, Result, Warning, text};
use wgpu::{Backends, DeviceType, Dx12Compiler, Features, InstanceDescriptor, InstanceFlags};

const GET_A_DRIVER: &str = if cfg!(windows) {
    "install your GPU's Vulkan driver, or for DirectX 12 put dxcompiler.dll (1.8.2502 or later, \
     from github.com/microsoft/DirectXShaderCompiler) on the PATH"
} else {
    "install your GPU's Vulkan driver"
};

/// A GPU, or a program that stands in for one, as one graphics interface offers it.
#[derive(Debug)]
pub struct Adapter {
    pub(super) raw: wgpu::Adapter,
    info: wgpu::AdapterInfo,
}

impl Adapter {
    /// The most capable adapter that `WGPU_BACKEND` and `WGPU_ADAPTER_NAME` allow.
    pub fn chosen() -> Result<&'static Self> {
        Self::in_turn(0)
    }

    /// Number `turn`, counting round the adapters that are as capable as that. Loading the drivers
    /// is slow, so a process keeps those that it first finds.
    pub(super) fn in_turn(turn: usize) -> Result<&'static Self> {
        static BEST: OnceLock<Vec<Adapter>> = OnceLock::new();
        let best = match BEST.get() {
            Some(best) => best,
            None => {
                let found = Self::find()?;
                BEST.get_or_init(|| found)
            }
        };
        let adapter = &best[turn % best.len()];
        if !adapter.raw.features().contains(Features::IMMEDIATES) {
            let message = format!("{} cannot pass arguments to a kernel", adapter.name());
            let hint = "choose another adapter with WGPU_ADAPTER_NAME, or use --device cpu";
            return Err(Error::fault(Code::OldDevice, message, hint));
        }
        Ok(adapter)
    }

    fn all() -> Vec<Self> {
        let mut descriptor = InstanceDescriptor::new_without_display_handle();
        descriptor.flags = InstanceFlags::empty();
        // Past its budget, a driver would quietly move weights to the host's far slower memory.
        descriptor.memory_budget_thresholds.for_resource_creation = Some(100);
        let mut descriptor = descriptor.with_env();
        // Without DXC, wgpu would fall back to FXC, which is unmaintained and has neither subgroups
        // nor int8 dot products. Asked for DXC by name, it offers no DirectX 12 adapter instead.
        descriptor.backend_options.dx12.shader_compiler = Dx12Compiler::default_dynamic_dxc();
        let instance = wgpu::Instance::new(descriptor);
        let adapters = pollster::block_on(instance.enumerate_adapters(Backends::all()));
        adapters.into_iter().map(|raw| Self { info: raw.get_info(), raw }).collect()
    }

    /// wgpu's own helper for `WGPU_ADAPTER_NAME` panics if nothing matches.
    fn find() -> Result<Vec<Self>> {
        let mut all = Self::all();
        if all.is_empty() {
            let hint = format!("{GET_A_DRIVER}, check WGPU_BACKEND, or use --device cpu");
            return Err(Error::fault(Code::NoDevice, "wgpu finds no GPU adapter", hint));
        }
        let names = text::list(all.iter().map(Self::name), "and");
        let wanted = std::env::var("WGPU_ADAPTER_NAME").unwrap_or_default();
        let is_wanted = |own: &Self| own.info.name.to_lowercase().contains(&wanted.to_lowercase());
        all.retain(is_wanted);
        // A card is offered once by each interface, so only one interface counts.
        let kind = |own: &Self| (own.rank(), own.info.backend);
        let Some(best) = all.iter().min_by_key(|own| own.rank()).map(kind) else {
            let message = format!("WGPU_ADAPTER_NAME is {wanted:?}, and wgpu finds only {names}");
            let hint = "set it to part of an adapter's name, or unset it";
            return Err(Error::fault(Code::NoDevice, message, hint));
        };
        all.retain(|own| kind(own) == best);
        Ok(all)
    }

    fn rank(&self) -> u8 {
        match self.info.device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        }
    }

    /// Its name and its interface, such as `NVIDIA H200 (Vulkan)`.
    pub fn name(&self) -> String {
        format!("{} ({:?})", self.info.name, self.info.backend)
    }

    /// Whether it is a discrete card with F16 arithmetic, which the old and slow ones lack.
    pub(super) fn is_fast(&self) -> bool {
        self.info.device_type == DeviceType::DiscreteGpu
            && self.raw.features().contains(Features::SHADER_F16)
    }

    pub(super) fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    /// Says so if it is no real GPU. Such an adapter computes the same model, only slowly.
    pub fn warning(&self) -> Option<Warning> {
        self.is_software().then(|| {
            let message = format!(
                "the adapter {} is software that runs on the CPU: --device cpu is much faster",
                self.name()
            );
            Warning::new(Code::SoftwareAdapter, message)
        })
    }
}
