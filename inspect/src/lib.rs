//! The bits-per-weight audit of a model, and its renderings.
//!
//! This crate is internal. The supported interface is the `tritpack` crate.

#![forbid(unsafe_code)]

mod chart;

pub use chart::line_chart;
