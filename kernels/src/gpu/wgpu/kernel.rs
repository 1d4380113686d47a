//! A kernel's source, a launch of it, and its compilation.
#![allow(unsafe_code)]

use std::fmt::Write;

use wgpu::{BindGroupLayoutEntry, BindingType, BufferBindingType, ShaderRuntimeChecks};

use super::Buffer;

/// Files of `kernels/wgsl/` that together have one entry point, which is in the last.
pub(super) struct Kernel {
    pub name: &'static str,
    pub source: &'static str,
}

/// The [`Kernel`] of these files, which are named without their extension.
macro_rules! kernel {
    ($($file:literal),+) => {
        $crate::gpu::wgpu::kernel::Kernel {
            name: concat!($($file, " "),+),
            source: concat!($(include_str!(concat!("../../../wgsl/", $file, ".wgsl"))),+),
        }
    };
}

/// The words of a kernel's `var<immediate>`, in the order of its fields.
macro_rules! arguments {
    ($($value:expr),* $(,)?) => {
        &[$($crate::gpu::wgpu::kernel::Argument::word($value)),*]
    };
}

pub(super) use {arguments, kernel};

/// A value that a kernel takes as one word.
pub(super) trait Argument {
    fn word(self) -> u32;
}

impl Argument for usize {
    fn word(self) -> u32 {
        u32::try_from(self).unwrap_or(u32::MAX)
    }
}

impl Argument for bool {
    fn word(self) -> u32 {
        self.into()
    }
}

impl Argument for f32 {
    fn word(self) -> u32 {
        self.to_bits()
    }
}

/// The name and the value of a `const` that a kernel's source leaves to be defined.
pub(super) type Constant = (&'static str, usize);

/// One dispatch.
pub(super) struct Launch<'a> {
    pub kernel: &'a Kernel,
    /// The kernel is compiled once for each set of values.
    pub constants: &'a [Constant],
    pub arguments: &'a [u32],
    /// The kernel's bindings are these, and then `writes`.
    pub reads: &'a [&'a Buffer],
    pub writes: &'a [&'a Buffer],
    /// The number of workgroups along each axis.
    pub grid: [usize; 3],
    /// Roughly its multiply-adds, or zero where they are too few to matter to a watchdog.
    pub work: usize,
}

/// A compiled kernel.
pub(super) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroupLayout,
}

impl Launch<'_> {
    fn source(&self, has_subgroups: bool) -> String {
        let mut source = String::new();
        for (name, value) in self.constants {
            writeln!(source, "const {name} = {value}u;").expect("a string takes any text");
        }
        let reduction = match has_subgroups {
            true => include_str!("../../../wgsl/reduce_by_subgroups.wgsl"),
            false => include_str!("../../../wgsl/reduce_by_halving.wgsl"),
        };
        source + include_str!("../../../wgsl/floats.wgsl") + reduction + self.kernel.source
    }

    fn bindings(&self, device: &wgpu::Device) -> wgpu::BindGroupLayout {
        let entry = |binding: usize| BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: BindingType::Buffer {
                ty: BufferBindingType::Storage { read_only: binding < self.reads.len() },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..self.reads.len() + self.writes.len()).map(entry).collect();
        device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: Some(self.kernel.name),
            entries: &entries,
        })
    }

    pub fn compile(&self, device: &wgpu::Device) -> Pipeline {
        let label = Some(self.kernel.name);
        let source = self.source(device.features().contains(wgpu::Features::SUBGROUP));
        let descriptor =
            wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
        // The counters that wgpu would add to every loop keep a driver from unrolling it.
        let checks = ShaderRuntimeChecks { force_loop_bounding: false, ..Default::default() };
        // SAFETY: the kernels are our own, and each of their loops counts up or down to a bound.
        let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
        let bindings = self.bindings(device);
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&bindings)],
            immediate_size: size_of_val(self.arguments) as u32,
        });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                // Every kernel writes its workgroup memory before it reads it.
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { raw, bindings }
    }
}
