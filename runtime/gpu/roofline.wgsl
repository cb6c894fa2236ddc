// The buffer holds zeros and a power of two of vectors. The stores never happen, but a driver cannot know that.
@group(0) @binding(0) var<storage, read_write> data: array<vec4f>;

@compute @workgroup_size(256)
fn multiply(@builtin(local_invocation_index) lane: u32) {
    let k = data[lane] + 0.5;
    var a = k; var b = k + 1.0; var c = k + 2.0; var d = k + 3.0;
    var e = k + 4.0; var f = k + 5.0; var g = k + 6.0; var h = k + 7.0;
    for (var turn = 0; turn < 256; turn++) {
        a = fma(a, k, k); b = fma(b, k, k); c = fma(c, k, k); d = fma(d, k, k);
        e = fma(e, k, k); f = fma(f, k, k); g = fma(g, k, k); h = fma(h, k, k);
    }
    let total = a + b + c + d + e + f + g + h;
    if (any(total < vec4f())) { data[lane] = total; }
}

@compute @workgroup_size(256)
fn read(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let last = arrayLength(&data) - 1u;
    var total = vec4f();
    for (var turn = 0u; turn < 16u; turn++) {
        total += data[((group.x * 16u + turn) * 256u + lane) & last];
    }
    if (any(total < vec4f())) { data[lane] = total; }
}
