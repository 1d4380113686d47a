//! End-to-end tests of the real command, one module per subject.

mod support;
