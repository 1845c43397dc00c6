//! The kernels under test. They know nothing of gate. Strides count elements.

/// A Q8_0 block is a float16 scale and 32 signed bytes.
const BLOCK: usize = 32;
const BLOCK_BYTES: usize = 34;

pub struct Matrix<'a, T> {
    pub data: &'a [T],
    pub stride: usize,
}

impl<T> Matrix<'_, T> {
    fn row(&self, index: usize, length: usize) -> &[T] {
        &self.data[index * self.stride..][..length]
    }
}

fn finite_half(low: u8, high: u8) -> f32 {
    let half = u32::from(u16::from_le_bytes([low, high]));
    // The product moves the exponent's bias, and normalises a subnormal.
    f32::from_bits((half & 0x8000) << 16 | (half & 0x7FFF) << 13) * f32::from_bits(239 << 23)
}

fn dot(row: &[u8], x: &[f32]) -> f32 {
    let mut sum = 0.0;
    for (block, x) in row.chunks_exact(BLOCK_BYTES).zip(x.chunks_exact(BLOCK)) {
        let scale = finite_half(block[0], block[1]);
        for (&code, x) in block[2..].iter().zip(x) {
            sum += scale * f32::from(code as i8) * x;
        }
    }
    sum
}

pub fn matmul_q8_0(w: Matrix<u8>, x: Matrix<f32>, out: &mut [f32], out_stride: usize, shape: [usize; 3]) {
    let [rows, cols, batch] = shape;
    for token in 0..batch {
        for row in 0..rows {
            out[token * out_stride + row] = dot(w.row(row, cols / BLOCK * BLOCK_BYTES), x.row(token, cols));
        }
    }
}

pub fn rms_norm(x: Matrix<f32>, weight: &[f32], out: &mut [f32], out_stride: usize, shape: [usize; 2], eps: f32) {
    let [rows, cols] = shape;
    for row in 0..rows {
        let x = x.row(row, cols);
        let root = (x.iter().map(|x| x * x).sum::<f32>() / cols as f32 + eps).sqrt();
        for col in 0..cols {
            out[row * out_stride + col] = x[col] / root * weight[col];
        }
    }
}
