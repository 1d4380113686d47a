//! A mixture of experts. The tokens that chose an expert go through it as one batch.

use tritpack_kernels::{Input, Matrix, floats};
use tritpack_ternary::Architecture;

use super::Batch;
use super::products::{Epilogue, Job};

/// A token's visit to an expert.
#[derive(Clone, Copy)]
struct Visit {
    expert: usize,
    token: usize,
    weight: f32,
}

/// Memory that the mixture uses again from layer to layer.
#[derive(Default)]
pub(super) struct Routing {
    scores: Vec<f32>,
    /// Sorted by expert. The buffers below have a row for each.
    visits: Vec<Visit>,
    inputs: Vec<Input>,
    outputs: Vec<f32>,
}

/// The `used` best experts of a token, weighted by a softmax over their scores alone.
fn choose(token: usize, scores: &[f32], used: usize) -> impl Iterator<Item = Visit> {
    let mut experts: Vec<usize> = (0..scores.len()).collect();
    experts
        .select_nth_unstable_by(used - 1, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
    experts.truncate(used);
    experts.sort_unstable();
    let mut weights: Vec<f32> = experts.iter().map(|&expert| scores[expert]).collect();
    let total = floats::exponentials(&mut weights, 1.0);
    experts.into_iter().zip(weights).map(move |(expert, w)| Visit {
        expert,
        token,
        weight: w / total,
    })
}

/// A job for each expert that is visited.
fn jobs<'a>(
    visits: &[Visit],
    inputs: &'a [&'a Input],
    column: usize,
    matrices: impl Fn(usize) -> (&'a Matrix, Option<&'a Matrix>),
) -> Vec<Job<'a>> {
    let mut next_row = 0;
    let job = |visits: &[Visit]| {
        let (first_row, (matrix, up)) = (next_row, matrices(visits[0].expert));
        next_row += visits.len();
        Job { first_row, column, inputs: &inputs[first_row..next_row], matrix, up }
    };
    visits.chunk_by(|a, b| a.expert == b.expert).map(job).collect()
}

impl Batch {
    pub(super) fn mix(
        &mut self,
        norm: &Vec<f32>,
        router: &Matrix,
        [gates, ups, downs]: &[Vec<Matrix>; 3],
    ) {
        let Architecture { width, feed_forward, experts, multipliers, .. } = self.architecture;
        let (workers, ranks) = (&mut self.workers, &self.ranks);
        let Routing { scores, visits, inputs, outputs } = &mut self.routing;

        // The experts of a tensor share its grid, so what suits the first suits them all.
        let matrices = [router, &gates[0], &ups[0]];
        let tokens =
            workers.prepare(&mut self.inputs, self.residual.chunks(width), Some(norm), &matrices);
        let routing = Job { first_row: 0, column: 0, inputs: &tokens, matrix: router, up: None };
        workers.multiply(&[routing], Epilogue::Store(1.0), scores, gates.len());
        let used = experts.map_or(1, |experts| experts.used);
        visits.clear();
        visits.extend(scores.chunks(gates.len()).enumerate().flat_map(|(t, s)| choose(t, s, used)));
        visits.sort_by_key(|visit| visit.expert);

        let visitors: Vec<&Input> = visits.iter().map(|visit| tokens[visit.token]).collect();
        let column = ranks.share(feed_forward).start;
        let gating = jobs(visits, &visitors, column, |expert| (&gates[expert], Some(&ups[expert])));
        workers.multiply(&gating, Epilogue::Gate(self.gate), &mut self.hidden, feed_forward);
        ranks.gather(&mut self.hidden, feed_forward, 1);

        let hidden = workers.prepare(inputs, self.hidden.chunks(feed_forward), None, &[&downs[0]]);
        let own = ranks.share(width);
        let lowering = jobs(visits, &hidden, own.start, |expert| (&downs[expert], None));
        workers.multiply(&lowering, Epilogue::Store(multipliers.residual), outputs, width);
        for (visit, output) in visits.iter().zip(outputs.chunks(width)) {
            let residual = &mut self.residual[visit.token * width..][own.clone()];
            floats::add_scaled(residual, &output[own.clone()], visit.weight);
        }
        ranks.gather(&mut self.residual, width, 1);
    }
}
