// Scalar functions for generated shaders, which each get only those that they call.
// Blank lines separate them. A call of `name_x4` gets a wrapper that applies `name` to each of four lanes.
// No loop here may make more than 36 turns, which is what `library.py` counts for each.

// A constant expression may not be infinite or NaN, but a function's result may.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

// Shader compilers turn (1 + x) - 1 into x, and x * 0 into 0. They cannot see through this, nor cancel two of it.
fn opaque(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) + hidden_zero); }

// Shader compilers may assume that no float is NaN, so this looks at the bits.
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }

fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u; }

fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }

fn infinity() -> f32 { return from_bits(0x7f800000u); }

// Mesa 22's software driver miscompiles the usual masking of bits when a select follows it.
fn with_sign_of(x: f32, other: f32) -> f32 { return select(abs(x), -abs(x), bitcast<i32>(other) < 0); }

// NVIDIA's compiler would turn a bare comparison and a select into min or max, which drop NaN.
fn lt_f32(a: f32, b: f32) -> bool { return (a < b) & !is_nan(a) & !is_nan(b); }

fn le_f32(a: f32, b: f32) -> bool { return (a <= b) & !is_nan(a) & !is_nan(b); }

fn maximum_f32(a: f32, b: f32) -> f32 { return select(max(a, b), not_a_number(), is_nan(a) | is_nan(b)); }

fn minimum_f32(a: f32, b: f32) -> f32 { return select(min(a, b), not_a_number(), is_nan(a) | is_nan(b)); }

// A GPU multiplies by a rounded reciprocal, after which floor or round can go the wrong way. The remainder of the
// mantissas is exact in wrapping integers, and corrects the quotient to the nearest float.
fn div_f32(a: f32, b: f32) -> f32 {
    let bits = bitcast<vec2<i32>>(vec2(a, b));
    let exponents = (bits >> vec2(23u)) & vec2(0xff);
    let mantissas = (bits & vec2(0x7fffff)) | vec2(0x800000);
    let divisor = mantissas.y;
    let doubled = i32(mantissas.x < divisor);
    let dividend = mantissas.x << u32(doubled);
    let reciprocal = 1.0 / f32(divisor);
    var quotient = i32(f32(dividend) * reciprocal * 8388608.0);
    quotient += i32(floor(f32((dividend << 23u) - quotient * divisor) * reciprocal));
    quotient += i32(2 * ((dividend << 23u) - quotient * divisor) > divisor);
    let all_three = vec3(exponents, exponents.x - exponents.y + 127 - doubled);
    let nearest = bitcast<f32>((((bits.x ^ bits.y) >> 31u) << 31u) | (((all_three.z - 1) << 23u) + quotient));
    return select(a / opaque(b), nearest, all(all_three > vec3(0)) & all(all_three < vec3(255)));
}

// The built-in may be a unit in the last place off, even for a square.
fn sqrt_f32(x: f32) -> f32 {
    let whole = round(sqrt(x));
    return select(sqrt(x), whole, whole * whole == x);
}

fn exp_f32(x: f32) -> f32 { return select(exp(x), x, is_nan(x)); }

// Near 1 the built-in promises only an absolute error, so there this sums the series of 2 atanh(s).
fn log_f32(x: f32) -> f32 {
    let s = (x - 1.0) / (x + 1.0);
    let z = s * s;
    let series = s * (2.0 + z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9)))));
    let bits = bitcast<u32>(x); // the built-in takes a denormal for 0, or for another number
    let far = select(log(x), log(f32(bits)) - 103.278930, bits - 1u < 0x7fffffu);
    return select(select(far, series, abs(x - 1.05) < 0.35), x, is_nan(x));
}

// The built-in overflows to NaN on some drivers, and cancels near 0.
fn tanh_f32(x: f32) -> f32 {
    let z = x * x;
    let series = x + x * z * (-1.0 / 3 + z * (2.0 / 15 + z * (-17.0 / 315 + z * (62.0 / 2835))));
    let far = with_sign_of(1.0 - 2.0 / (exp(2.0 * min(abs(x), 10.0)) + 1.0), x);
    return select(select(far, series, z < 0.09), x, is_nan(x));
}

// Least-squares fits at Chebyshev nodes: of erf(x) / x below 1, and of log(erfc(x)) from 1 to 4.
fn erf_f32(x: f32) -> f32 {
    let z = x * x;
    let near = x * (1.12837917 + z * (-0.376126299 + z * (0.112836257 + z * (-0.0268553995
        + z * (0.00519121838 + z * (-0.000803484665 + z * 7.93349389e-05))))));
    let a = min(abs(x), 4.0);
    let far = 1.0 - exp(-0.000341962343 + a * (-1.12708892 + a * (-0.638142486 + a * (-0.103111457
        + a * (0.0218417071 + a * (-0.00294894595 + a * 0.00018655171))))));
    return select(select(with_sign_of(far, x), near, z < 1.0), x, is_nan(x));
}

// The fraction of x / (2 pi) in 32 bits, for |x| from 1. Only 64 bits of 1 / (2 pi) matter; the exponent picks them.
fn fraction_of_turn(x: f32) -> i32 {
    var words = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let mantissa = (bitcast<u32>(x) & 0x7fffffu) | 0x800000u;
    let start = ((bitcast<u32>(x) >> 23u) & 0xffu) - 118u;
    let at = start >> 5u;
    let shift = start & 31u;
    let high = (words[at] << shift) | shr_u32(words[at + 1u], 32u - shift);
    let low = (words[at + 1u] << shift) | shr_u32(words[at + 2u], 32u - shift);
    let fraction = i32(mantissa * high + u32(f32(mantissa) * f32(low) / 4294967296.0));
    return select(fraction, -fraction, x < 0.0);
}

// sin(x + quarters * pi / 2). The built-ins promise only 11 bits, and nothing beyond pi.
fn shifted_sine(x: f32, quarters: i32) -> f32 {
    let turns = round(x * 0.636619772);
    // pi / 2 in parts of few bits, whose products are exact
    var r = opaque(x - turns * 1.5703125);
    r = opaque(r - turns * 4.8351287841796875e-4);
    r = opaque(r - turns * 3.1385570764541626e-7);
    r -= turns * 6.077100628276710e-11;
    var quadrant = i32(turns);
    if abs(x) > 10000.0 {
        let fraction = fraction_of_turn(x);
        quadrant = (fraction + 0x20000000) >> 30u;
        r = f32(fraction - (quadrant << 30u)) * 1.46291807927e-9;
    }
    quadrant += quarters;
    let z = r * r;
    let sine = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))));
    let cosine = 1.0 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320 - z * (1.0 / 3628800)))));
    let value = select(sine, cosine, (quadrant & 1) == 1);
    return select(not_a_number(), select(value, -value, (quadrant & 2) == 2), is_finite(x));
}

fn sin_f32(x: f32) -> f32 { return shifted_sine(x, 0); }

fn cos_f32(x: f32) -> f32 { return shifted_sine(x, 1); }

// The built-in promises only 11 bits. Two halvings of the angle bring the argument below 0.2.
fn atan_f32(x: f32) -> f32 {
    let large = abs(x) > 1.0;
    var t = select(abs(x), 1.0 / abs(x), large);
    t = t / (1.0 + sqrt(1.0 + t * t));
    t = t / (1.0 + sqrt(1.0 + t * t));
    let z = t * t;
    let angle = t * (4.0 + z * (-4.0 / 3 + z * (4.0 / 5 + z * (-4.0 / 7 + z * (4.0 / 9)))));
    return select(with_sign_of(select(angle, 1.57079633 - angle, large), x), x, is_nan(x));
}

// C's pow. The built-in is undefined for a base that is not positive.
fn pow_f32(base: f32, exponent: f32) -> f32 {
    if is_nan(base) { return select(base, 1.0, !is_nan(exponent) && exponent == 0.0); }
    if is_nan(exponent) { return select(exponent, 1.0, base == 1.0); }
    if exponent == 0.0 || (abs(base) == 1.0 && !is_finite(exponent)) { return 1.0; }
    let whole = floor(exponent) == exponent;
    if base < 0.0 && is_finite(base) && !whole { return not_a_number(); }
    var size = exp(exponent * log_f32(abs(base)));
    if whole && abs(exponent) <= 32.0 { // repeated squaring is exact where the result can be
        let count = u32(abs(exponent));
        let first = select(abs(base), 1.0 / abs(base), exponent < 0.0);
        let second = first * first;
        let fourth = second * second;
        let eighth = fourth * fourth;
        let sixteenth = eighth * eighth;
        let bits = (vec3(count) & vec3(1u, 2u, 4u)) != vec3(0u);
        let low = select(vec3(1.0), vec3(first, second, fourth), bits);
        let more_bits = (vec3(count) & vec3(8u, 16u, 32u)) != vec3(0u);
        let high = select(vec3(1.0), vec3(eighth, sixteenth, sixteenth * sixteenth), more_bits);
        size = low.x * low.y * low.z * high.x * high.y * high.z;
    }
    return select(size, with_sign_of(size, base), whole && floor(exponent * 0.5) * 2.0 != exponent);
}

// Exact, by long division of the mantissas. The operator % rounds the quotient first.
fn fmod_f32(a: f32, b: f32) -> f32 {
    if !is_finite(a) || is_nan(b) || b == 0.0 { return not_a_number(); }
    if abs(a) < abs(b) { return a; }
    let x = frexp(abs(a));
    let y = frexp(abs(b));
    let divisor = u32(y.fract * 16777216.0);
    var rest = u32(x.fract * 16777216.0) % divisor;
    for (var places = x.exp - y.exp; places > 0; places -= 8) {
        rest = (rest << u32(min(places, 8))) % divisor;
    }
    return with_sign_of(ldexp(f32(rest) / 8388608.0, y.exp - 1), a);
}

// Rounds to the nearest value with `dropped` fewer mantissa bits, and halves to the even one.
fn round_mantissa(x: f32, dropped: u32) -> f32 {
    let bits = bitcast<u32>(x);
    let raised = bits + (1u << (dropped - 1u)) - 1u + ((bits >> dropped) & 1u);
    return select(bitcast<f32>((raised >> dropped) << dropped), not_a_number(), is_nan(x));
}

fn round_bf16(x: f32) -> f32 { return round_mantissa(x, 16u); }

// WGSL leaves the direction of its own conversion open.
fn round_f16(x: f32) -> f32 {
    let normal = select(round_mantissa(x, 13u), with_sign_of(infinity(), x), abs(x) >= 65520.0);
    return select(select(normal, round(x * 16777216.0) / 16777216.0, abs(x) < 6.103515625e-5), x, is_nan(x));
}

fn pack_f16(x: vec2<f32>) -> u32 { return pack2x16float(vec2(round_f16(x.x), round_f16(x.y))); }

fn unpack_f16(word: u32) -> vec2<f32> { return unpack2x16float(word); }

fn pack_bf16(x: vec2<f32>) -> u32 { return (bitcast<u32>(round_bf16(x.x)) >> 16u) | bitcast<u32>(round_bf16(x.y)); }

fn unpack_bf16(word: u32) -> vec2<f32> { return bitcast<vec2<f32>>(vec2(word << 16u, word & 0xffff0000u)); }

fn bits_of_f16(x: f32) -> u32 { return pack_f16(vec2(x, 0.0)); }

fn bits_of_bf16(x: f32) -> u32 { return pack_bf16(vec2(x, 0.0)); }

fn f16_of_bits(bits: u32) -> f32 { return unpack_f16(bits).x; }

fn bf16_of_bits(bits: u32) -> f32 { return unpack_bf16(bits).x; }

// An integer that sorts as the float does, with NaN last and both zeros equal.
fn rank_f32(x: f32) -> i32 {
    let size = bitcast<i32>(x) & 0x7fffffff;
    return select(select(size, -size, bitcast<i32>(x) < 0), 0x7fffffff, is_nan(x));
}

fn div_i32(a: i32, b: i32) -> i32 { return select(a / b, 0, b == 0); }

fn div_u32(a: u32, b: u32) -> u32 { return select(a / b, 0u, b == 0u); }

// Vulkan leaves the remainder of negative operands undefined.
fn fmod_i32(a: i32, b: i32) -> i32 { return select(a - a / b * b, 0, b == 0 || b == -1); }

fn fmod_u32(a: u32, b: u32) -> u32 { return a % b; }

fn floor_div(a: i32, b: i32) -> i32 { return div_i32(select(a, a - b + 1, a < 0), b); }

fn pow_u32(base: u32, exponent: u32) -> u32 {
    var result = 1u;
    var square = base;
    for (var rest = exponent; rest != 0u; rest >>= 1u) {
        result *= select(1u, square, (rest & 1u) == 1u);
        square *= square;
    }
    return result;
}

fn pow_i32(base: i32, exponent: i32) -> i32 {
    if exponent < 0 { return select(0, select(1, base, (exponent & 1) == 1), abs(base) == 1); }
    return i32(pow_u32(u32(base), u32(exponent)));
}

// WGSL takes a shift's count modulo 32, where NumPy shifts everything out.
fn shl_u32(x: u32, count: u32) -> u32 { return select(0u, x << count, count < 32u); }

fn shl_i32(x: i32, count: i32) -> i32 { return i32(shl_u32(u32(x), u32(count))); }

fn shr_u32(x: u32, count: u32) -> u32 { return select(0u, x >> count, count < 32u); }

fn shr_i32(x: i32, count: i32) -> i32 { return x >> min(u32(count), 31u); }

// Records a launch's first fault for the host: 1 is an index out of range, 2 an integer overflow, 3 a float16 one.
fn report(fault: i32, index: i32, limit: i32) {
    if atomicExchange(&status.raised, 1u) == 0u {
        status.fault = fault;
        status.index = index;
        status.limit = limit;
    }
}

fn bounded(index: i32, limit: i32, checked: bool) -> i32 {
    if index >= 0 && index < limit { return index; }
    if checked { report(1, index, limit); }
    return -1;
}

fn within_f16(x: f32) -> f32 {
    if is_finite(x) && abs(x) >= 65520.0 { report(3, 0, 0); }
    return x;
}

// 64-bit integers are held in 32 bits, so a result that needs more is a fault.
fn fitting(x: i32, fits: bool) -> i32 {
    if !fits { report(2, 0, 0); }
    return x;
}

fn add_i64(a: i32, b: i32) -> i32 { return fitting(a + b, ((a ^ (a + b)) & (b ^ (a + b))) >= 0); }

fn sub_i64(a: i32, b: i32) -> i32 { return fitting(a - b, ((a ^ b) & (a ^ (a - b))) >= 0); }

// A product that wrapped is at least 2^32 away from the true one.
fn mul_i64(a: i32, b: i32) -> i32 { return fitting(a * b, abs(f32(a) * f32(b) - f32(a * b)) < 1e9); }

fn neg_i64(x: i32) -> i32 { return sub_i64(0, x); }

fn abs_i64(x: i32) -> i32 { return fitting(abs(x), x != -2147483648); }

fn div_i64(a: i32, b: i32) -> i32 { return fitting(div_i32(a, b), a != -2147483648 || b != -1); }

fn shl_i64(x: i32, count: i32) -> i32 { return fitting(shl_i32(x, count), shr_i32(shl_i32(x, count), count) == x); }

fn pow_i64(base: i32, exponent: i32) -> i32 {
    if exponent < 0 || (base >= -1 && base <= 1) { return pow_i32(base, exponent); }
    var result = 1;
    for (var turn = 0; turn < min(exponent, 32); turn++) { result = mul_i64(result, base); }
    return result;
}

// What has no such integer gives the lowest, as on x86, where WGSL's own conversion would give the nearest.
fn i32_of_f32(x: f32) -> i32 { return select(i32(-2147483648), i32(x), is_finite(x) & (abs(x) < 2147483648.0)); }

// A negative number wraps, as on the CPU.
fn u32_of_f32(x: f32) -> u32 { return select(0u, select(u32(x), u32(i32(x)), x < 0.0), is_finite(x)); }

// NaN and infinity have no integer on the CPU either, and models cast them in branches that they discard.
fn i64_of_f32(x: f32) -> i32 {
    return fitting(i32_of_f32(x), !is_finite(x) || (x >= -2147483648.0 && x < 2147483648.0));
}

fn not_negative(x: i32) -> i32 { return fitting(x, x >= 0); }
