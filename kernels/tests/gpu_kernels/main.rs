//! The GPU kernels against plain loops. `products` and `steps` hold checks that any device must
//! pass, and each device's module runs them at sizes that reach all its kernels.

mod cuda;
mod joined;
mod products;
mod sample;
mod steps;
mod support;
#[cfg(feature = "wgpu")]
mod wgpu;
