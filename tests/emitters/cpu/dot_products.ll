; The dot-product instructions of AVX-512, as the pseudocode in Intel's manual defines them.

; Each lane adds the products of two pairs of signed 16-bit integers.
define internal <16 x i32> @pmaddw.d(<32 x i16> %a, <32 x i16> %b) {
  %x = sext <32 x i16> %a to <32 x i32>
  %y = sext <32 x i16> %b to <32 x i32>
  %products = mul <32 x i32> %x, %y
  %sums = call <16 x i32> @add_pairs(<32 x i32> %products)
  ret <16 x i32> %sums
}

; Each lane adds four products of an unsigned byte of %a and a signed byte of %b, and does not saturate.
define internal <16 x i32> @vpdpbusd(<16 x i32> %total, <64 x i8> %a, <64 x i8> %b) {
  %x = zext <64 x i8> %a to <64 x i32>
  %y = sext <64 x i8> %b to <64 x i32>
  %products = mul <64 x i32> %x, %y
  %parts = call {<32 x i32>, <32 x i32>} @llvm.vector.deinterleave2(<64 x i32> %products)
  %even = extractvalue {<32 x i32>, <32 x i32>} %parts, 0
  %odd = extractvalue {<32 x i32>, <32 x i32>} %parts, 1
  %pairs = add <32 x i32> %even, %odd
  %sums = call <16 x i32> @add_pairs(<32 x i32> %pairs)
  %result = add <16 x i32> %total, %sums
  ret <16 x i32> %result
}

define internal <16 x i32> @add_pairs(<32 x i32> %x) {
  %parts = call {<16 x i32>, <16 x i32>} @llvm.vector.deinterleave2(<32 x i32> %x)
  %even = extractvalue {<16 x i32>, <16 x i32>} %parts, 0
  %odd = extractvalue {<16 x i32>, <16 x i32>} %parts, 1
  %sums = add <16 x i32> %even, %odd
  ret <16 x i32> %sums
}

; Each lane does a fused multiply-add for its high halves, and then one for its low halves.
define internal <16 x float> @dpbf16ps(<16 x float> %total, <32 x bfloat> %a, <32 x bfloat> %b) {
  %x = bitcast <32 x bfloat> %a to <16 x i32>
  %y = bitcast <32 x bfloat> %b to <16 x i32>
  %x.high = and <16 x i32> %x, splat (i32 -65536)
  %y.high = and <16 x i32> %y, splat (i32 -65536)
  %x.low = shl <16 x i32> %x, splat (i32 16)
  %y.low = shl <16 x i32> %y, splat (i32 16)
  %start = bitcast <16 x float> %total to <16 x i32>
  %first = call <16 x i32> @flushing_fma(<16 x i32> %x.high, <16 x i32> %y.high, <16 x i32> %start)
  %second = call <16 x i32> @flushing_fma(<16 x i32> %x.low, <16 x i32> %y.low, <16 x i32> %first)
  %result = call <16 x float> @flushed(<16 x i32> %second)
  ret <16 x float> %result
}

define internal <16 x i32> @flushing_fma(<16 x i32> %a, <16 x i32> %b, <16 x i32> %c) {
  %x = call <16 x float> @flushed(<16 x i32> %a)
  %y = call <16 x float> @flushed(<16 x i32> %b)
  %z = call <16 x float> @flushed(<16 x i32> %c)
  %sum = call <16 x float> @llvm.fma(<16 x float> %x, <16 x float> %y, <16 x float> %z)
  %bits = bitcast <16 x float> %sum to <16 x i32>
  ret <16 x i32> %bits
}

; Returns the floats that have these bits, with a zero of the same sign for each subnormal.
define internal <16 x float> @flushed(<16 x i32> %bits) {
  %exponent = and <16 x i32> %bits, splat (i32 u0x7F800000)
  %is_tiny = icmp eq <16 x i32> %exponent, zeroinitializer
  %sign = and <16 x i32> %bits, splat (i32 u0x80000000)
  %kept = select <16 x i1> %is_tiny, <16 x i32> %sign, <16 x i32> %bits
  %result = bitcast <16 x i32> %kept to <16 x float>
  ret <16 x float> %result
}
