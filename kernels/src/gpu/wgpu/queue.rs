//! Records launches, and hands them to the driver a few at a time.
//!
//! wgpu cannot replay commands, so every token's are recorded anew. The card starts on the first
//! of them while the host records the rest.

use std::collections::HashMap;

use super::kernel::{Launch, Pipeline};

/// The dispatches that are submitted together. An idle card gets the fewest, so that it starts soon.
/// Their number then doubles, since a submission costs the host as much as several dispatches do.
/// On an H200, Bonsai 8B's shapes ran 3% faster with these than with 4 and 48.
const FEWEST_AT_A_TIME: usize = 12;
const MOST_AT_A_TIME: usize = 96;

/// A kernel's name, and the values of its constants.
type Variant = (&'static str, Vec<usize>);

struct Compiled {
    pipeline: Pipeline,
    /// By the ids of their buffers.
    bind_groups: HashMap<Vec<u64>, wgpu::BindGroup>,
}

pub(super) struct Queue {
    device: wgpu::Device,
    raw: wgpu::Queue,
    /// The most multiply-adds that are submitted together, unless one launch has more.
    most_work: usize,
    kernels: HashMap<Variant, Compiled>,
    /// A pass must end before its encoder does, so it comes first.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    dispatches: usize,
    at_a_time: usize,
    work: usize,
}

impl Queue {
    pub fn new(device: wgpu::Device, raw: wgpu::Queue, most_work: usize) -> Self {
        let kernels = HashMap::new();
        Self {
            device,
            raw,
            most_work,
            kernels,
            pass: None,
            encoder: None,
            dispatches: 0,
            at_a_time: FEWEST_AT_A_TIME,
            work: 0,
        }
    }

    /// What records the next commands. It ends the current pass.
    pub fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        self.encoder.get_or_insert_with(|| self.device.create_command_encoder(&Default::default()))
    }

    pub fn launch(&mut self, launch: &Launch) {
        if self.work + launch.work > self.most_work && self.dispatches > 0 {
            self.submit();
        }
        let mut pass = match self.pass.take() {
            Some(pass) => pass,
            None => self.encoder().begin_compute_pass(&Default::default()).forget_lifetime(),
        };
        let variant = (launch.kernel.name, launch.constants.iter().map(|own| own.1).collect());
        let Compiled { pipeline, bind_groups } = self.kernels.entry(variant).or_insert_with(|| {
            Compiled { pipeline: launch.compile(&self.device), bind_groups: HashMap::new() }
        });
        let ids = launch.reads.iter().chain(launch.writes).map(|buffer| buffer.id).collect();
        let bound = bind_groups.entry(ids).or_insert_with(|| bind(&self.device, pipeline, launch));
        pass.set_pipeline(&pipeline.raw);
        pass.set_bind_group(0, &*bound, &[]);
        if !launch.arguments.is_empty() {
            pass.set_immediates(0, bytemuck::cast_slice(launch.arguments));
        }
        let [x, y, z] = launch.grid.map(|count| count as u32);
        pass.dispatch_workgroups(x, y, z);
        self.pass = Some(pass);
        self.dispatches += 1;
        self.work += launch.work;
        if self.dispatches == self.at_a_time {
            self.submit();
            self.at_a_time = MOST_AT_A_TIME.min(2 * self.at_a_time);
        }
    }

    /// Writes to the start of a buffer, after all that has been recorded.
    pub fn write(&mut self, buffer: &wgpu::Buffer, bytes: &[u8]) {
        // wgpu makes a write before the commands that are submitted next.
        if self.encoder.is_some() {
            self.submit();
        }
        self.raw.write_buffer(buffer, 0, bytes);
    }

    /// Submits all that is left, before a wait that will leave the card idle.
    pub fn flush(&mut self) {
        self.submit();
        self.at_a_time = FEWEST_AT_A_TIME;
    }

    fn submit(&mut self) {
        self.pass = None;
        self.raw.submit(self.encoder.take().map(wgpu::CommandEncoder::finish));
        self.dispatches = 0;
        self.work = 0;
    }

    /// Drops the bind groups of a buffer, which would keep its memory.
    pub fn forget(&mut self, buffer: u64) {
        for kernel in self.kernels.values_mut() {
            kernel.bind_groups.retain(|ids, _| !ids.contains(&buffer));
        }
    }
}

fn bind(device: &wgpu::Device, pipeline: &Pipeline, launch: &Launch) -> wgpu::BindGroup {
    let buffers = launch.reads.iter().chain(launch.writes).zip(0..);
    let entries = buffers.map(|(buffer, binding)| wgpu::BindGroupEntry {
        binding,
        resource: buffer.raw.as_entire_binding(),
    });
    device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: Some(launch.kernel.name),
        layout: &pipeline.bindings,
        entries: &entries.collect::<Vec<_>>(),
    })
}
