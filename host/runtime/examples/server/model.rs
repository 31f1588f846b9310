//! The model's weights, its answers as the host computes them, and the requests.

use std::ops::Range;

pub const VOCABULARY: usize = 32;
pub const WIDTH: usize = 256;
pub const HIDDEN: usize = 2048;
pub const LAYERS: usize = 2;
const MOST_TOKENS: usize = 16_384;

const MATRIX: usize = WIDTH * HIDDEN;

/// Where each part lies among the weights. Matrices are row-major, a row an input.
pub const EMBEDDING: Range<usize> = 0..VOCABULARY * WIDTH;
pub const HEAD: Range<usize> = EMBEDDING.end..EMBEDDING.end + WIDTH;

/// A layer's gate, up and down matrices.
pub fn matrices(layer: usize) -> [Range<usize>; 3] {
    [0, 1, 2].map(|nth| HEAD.end + (3 * layer + nth) * MATRIX).map(|start| start..start + MATRIX)
}

pub struct Model {
    pub weights: Vec<f32>,
    /// A token's score depends on no other token, so the host computes each once.
    scores: Vec<f32>,
}

impl Model {
    pub fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let scale = |at| if EMBEDDING.contains(&at) { 2.0 } else { 0.2 };
        let count = HEAD.end + 3 * LAYERS * MATRIX;
        let weights: Vec<_> = (0..count).map(|at| (rng.f32() - 0.5) * scale(at)).collect();
        let scores = weights[EMBEDDING].chunks(WIDTH).map(|row| score(&weights, row)).collect();
        Self { weights, scores }
    }

    /// How many of the scores are not the host's.
    pub fn wrong(&self, tokens: &[f32], scores: &[f32]) -> usize {
        let right = |&(&token, &score): &(&f32, &f32)| {
            let expected = self.scores[token as usize];
            (score - expected).abs() <= 2e-3 * (1.0 + expected.abs())
        };
        tokens.len() - tokens.iter().zip(scores).filter(right).count()
    }
}

fn score(weights: &[f32], embedding: &[f32]) -> f32 {
    let mut state = embedding.to_vec();
    for layer in 0..LAYERS {
        let [gate, up, down] = matrices(layer).map(|matrix| &weights[matrix]);
        let gated = product(&state, gate).into_iter().zip(product(&state, up));
        let hidden: Vec<_> = gated.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        state.iter_mut().zip(product(&hidden, down)).for_each(|(value, change)| *value += change);
    }
    product(&state, &weights[HEAD])[0]
}

fn product(row: &[f32], matrix: &[f32]) -> Vec<f32> {
    let mut sums = vec![0.0; matrix.len() / row.len()];
    for (input, weights) in row.iter().zip(matrix.chunks(sums.len())) {
        sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += input * weight);
    }
    sums
}

/// One client's requests. Their lengths are spread evenly over the octaves from 128 tokens to twice
/// the most that the model takes, and longer ones are cut to that most.
pub fn requests(seed: u64, count: usize) -> Vec<Vec<f32>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut request = || {
        let len = (128.0 * (2.0 * MOST_TOKENS as f64 / 128.0).powf(rng.f64())) as usize;
        (0..len.min(MOST_TOKENS)).map(|_| rng.usize(..VOCABULARY) as f32).collect()
    };
    (0..count).map(|_| request()).collect()
}
