//! Conversion between float32 and bfloat16.

/// The nearest bfloat16, with ties to even.
///
/// ```
/// assert_eq!(halves::to_bf16(1.0), 0x3f80);
/// ```
pub fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    if x.is_nan() {
        return (bits >> 16) as u16 | 0x40;
    }
    ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}
