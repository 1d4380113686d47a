// A mixture of experts: which ones a token visits, and the sum of what they say.
#pragma once
#include "tokens.cuh"

struct Mixture {
    const float* scores;   // The router's, by token.
    int* experts;          // By job: a token's `used` jobs are neighbours.
    float* shares;         // By job.
    int* queues;           // For each expert, room for all jobs.
    int* queue_lengths;    // Zero between uses.
    const float* answers;  // By job.
    Output out;
    int tokens;
    int count;
    int used;
};

// A warp takes a token. Renormalizing the chosen probabilities is a softmax over them alone.
KERNEL(32) route(const __grid_constant__ Mixture p) {
    let_next_start();
    await_inputs();
    const float* scores = p.scores + size_t(blockIdx.x) * p.count;
    int first_job = blockIdx.x * p.used;
    u64 taken = ~0ull;
    float top = 0, mass = 0;
    for (int job = first_job; job < first_job + p.used; ++job) {
        u64 best = 0;
        for (int expert = lane(); expert < p.count; expert += 32) {
            u64 key = ranked(scores[expert], expert);
            if (key < taken) best = max(best, key);
        }
        taken = best_of_lanes(best);
        int expert = ~u32(taken);
        if (job == first_job) top = scores[expert];
        float share = expf(scores[expert] - top);
        mass += share;
        if (lane() != 0) continue;
        p.experts[job] = expert, p.shares[job] = share;
        // A queue's order varies, but no job's result depends on its place.
        p.queues[size_t(expert) * p.tokens * p.used + atomicAdd(p.queue_lengths + expert, 1)] = job;
    }
    __syncwarp();
    for (int i = lane(); i < p.used; i += 32) p.shares[first_job + i] /= mass;
}

KERNEL(256) mix(const __grid_constant__ Mixture p) {
    let_next_start();
    await_inputs();
    if (blockIdx.x == 0 && blockIdx.y == 0) {
        for (int expert = threadIdx.x; expert < p.count; expert += blockDim.x)
            p.queue_lengths[expert] = 0;
    }
    size_t token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= p.out.width) return;
    float sum = 0;
    for (size_t job = token * p.used; job < (token + 1) * p.used; ++job) {
        sum += p.shares[job] * p.answers[job * p.out.width + column];
    }
    p.out.values[token * p.out.width + column] += sum * p.out.factor;
}
