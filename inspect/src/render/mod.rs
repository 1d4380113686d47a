//! An inspection for people and for spreadsheets.
//!
//! `tables` says once what is shown. Each rendering lays that out, and does its own escaping, since
//! a source's and a tensor's name are whatever their author chose.

mod csv;
mod html;
mod markdown;
mod tables;
mod text;

pub(crate) use self::csv::csv;
pub(crate) use self::html::html;
pub(crate) use self::markdown::markdown;
pub(crate) use self::text::text;
