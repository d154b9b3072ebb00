// StableHLO is the language that `jax.jit(f).lower(x).as_text()` prints.
module @layer_norm {
  func.func public @main(%x: tensor<64x256xf32>) -> tensor<64x256xf32> {
    %mean = call @row_means(%x) : (tensor<64x256xf32>) -> tensor<64x256xf32>
    %centred = stablehlo.subtract %x, %mean : tensor<64x256xf32>
    %squares = stablehlo.multiply %centred, %centred : tensor<64x256xf32>
    %variance = call @row_means(%squares) : (tensor<64x256xf32>) -> tensor<64x256xf32>
    %epsilon = stablehlo.constant dense<1.0e-05> : tensor<64x256xf32>
    %padded = stablehlo.add %variance, %epsilon : tensor<64x256xf32>
    %scale = stablehlo.rsqrt %padded : tensor<64x256xf32>
    %y = stablehlo.multiply %centred, %scale : tensor<64x256xf32>
    return %y : tensor<64x256xf32>
  }
  func.func private @row_means(%x: tensor<64x256xf32>) -> tensor<64x256xf32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sums = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<64x256xf32>, tensor<f32>) -> tensor<64xf32>
    %width = stablehlo.constant dense<256.0> : tensor<64xf32>
    %means = stablehlo.divide %sums, %width : tensor<64xf32>
    %wide = stablehlo.broadcast_in_dim %means, dims = [0] : (tensor<64xf32>) -> tensor<64x256xf32>
    return %wide : tensor<64x256xf32>
  }
}
