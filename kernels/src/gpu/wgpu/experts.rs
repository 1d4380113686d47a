//! A mixture of experts. Tokens are routed on the device, so the host never waits for a choice.

use tritpack_ternary::Result;

use super::kernel::{Kernel, Launch, arguments, kernel};
use super::product::{Projector, Routes};
use super::{Buffer, Wgpu};
use crate::gpu::{Branch, ExpertIo, Experts, Finish, Input};

const ROUTE: Kernel = kernel!("route");
const MIX: Kernel = kernel!("mix");

const ROUTE_THREADS: usize = 128;
const MIX_THREADS: usize = 256;

/// `outputs` gets a row for each visit of a token to an expert.
pub(super) fn mix(
    projector: &mut Projector,
    experts: &Experts<Wgpu>,
    io: ExpertIo<Wgpu>,
    outputs: &mut Buffer,
) -> Result<()> {
    let ExpertIo { tokens, residual, scores, choices, hidden } = io;
    let &Experts { norm, router, gated, down, used, gate, factor } = experts;
    let constants = &[("EXPERTS", router.outputs), ("USED", used)];

    let normed = Input::new(residual, tokens, Some(norm));
    projector.project(&[Branch::plain(router)], normed, None, Finish::Store(1.0), scores)?;
    choices.reserve(tokens * used)?;
    projector.handle.launch(Launch {
        kernel: &ROUTE,
        constants,
        arguments: &[],
        reads: &[scores],
        writes: &[choices],
        grid: [router.outputs.div_ceil(ROUTE_THREADS), tokens, 1],
        work: 0,
    });

    let routes = |jobs_per_row| Some(Routes { experts: choices, jobs_per_row });
    projector.project(&[gated], normed, routes(used), Finish::Gate(gate), hidden)?;
    let insides = Input::new(hidden, tokens * used, None);
    projector.project(&[down], insides, routes(1), Finish::Store(1.0), outputs)?;
    projector.handle.launch(Launch {
        kernel: &MIX,
        constants,
        arguments: arguments![down.matrix.outputs, factor],
        reads: &[scores, choices, outputs],
        writes: &[residual],
        grid: [down.matrix.outputs.div_ceil(MIX_THREADS), tokens, 1],
        work: 0,
    });
    Ok(())
}
