use halves::{from_bf16, to_bf16};

#[test]
fn every_value_survives_a_round_trip() {
    for bits in (0..=u16::MAX).filter(|&bits| !from_bf16(bits).is_nan()) {
        assert_eq!(to_bf16(from_bf16(bits)), bits);
    }
}

#[test]
fn ties_go_to_even() {
    assert_eq!(to_bf16(f32::from_bits(0x3f80_8000)), 0x3f80);
    assert_eq!(to_bf16(f32::from_bits(0x3f81_8000)), 0x3f82);
}

#[test]
#[ignore = "tries all 2^32 values"]
fn only_nan_becomes_nan() {
    for x in (0..=u32::MAX).map(f32::from_bits) {
        assert_eq!(from_bf16(to_bf16(x)).is_nan(), x.is_nan());
    }
}
