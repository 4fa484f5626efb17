"""Small layers, each of which names the fault that it catches."""

from support import NDHWC, NHWC

EDGES = {
    "plain_layer": "-n 2 -c 64 -H 9 -W 12 -k 72 -p 1 -q 1",
    "ragged_tiles": "-n 3 -c 67 -H 13 -W 11 -k 131 -p 1 -q 1",
    "pointwise": "-n 3 -c 136 -H 6 -W 8 -k 264 -y 1 -x 1",
    "pointwise_long_rows": "-n 3 -c 70 -H 10 -W 12 -k 100 -y 1 -x 1 --bias_type float32",
    "even_stride": "-n 3 -c 24 -H 12 -W 16 -k 40 -p 1 -q 1 -u 2 -v 2 --residual_type float32",
    "stride_skips_inputs": "-n 2 -c 8 -H 7 -W 8 -k 8 -y 2 -x 2 -u 3 -v 3",
    "stride_and_dilation_share_a_factor": "-n 2 -c 16 -H 15 -W 14 -k 8 -u 2 -v 4 -l 2 -j 6 -p 2 -q 5",
    "stride_beyond_the_image": "-n 2 -c 8 -H 2 -W 3 -k 8 -u 5 -v 4 -p 1 -q 2",
    "window_wholly_in_padding": "-n 2 -c 5 -H 4 -W 5 -k 3 -p 3 -q 4",
    "axes_not_interchangeable": "-n 1 -c 4 -H 9 -W 11 -k 6 -y 2 -x 3 -l 3 -j 1 -u 1 -v 2 -p 1 --pad_w_after 2",
    "group_ends_inside_a_vector": "-n 2 -c 15 -H 6 -W 7 -k 21 -g 3 -p 1 -q 1",
    "dilated_blocks": "-n 2 -c 9 -H 13 -W 23 -k 10 -p 2 -q 1 -l 2 -j 3",
    "five_taps": "-n 3 -c 16 -H 9 -W 11 -k 24 -y 5 -x 5 -p 2 -q 2 --bias_type float32",
    "plain_volume": "-_ 3 -n 2 -c 8 -! 4 -H 6 -W 7 -k 16 -$ 1 -p 1 -q 1",
    "wide_groups": "-n 2 -c 128 -H 6 -W 7 -k 128 -g 2 -p 1 -q 1",
    "small_groups": "-n 3 -c 96 -H 10 -W 12 -k 96 -g 24 -p 1 -q 1 -u 2 -v 2",
    "depthwise": "-n 3 -c 40 -H 14 -W 14 -k 40 -g 40 -p 1 -q 1",
    "depthwise_strided": "-n 2 -c 19 -H 17 -W 23 -k 19 -g 19 -y 5 -x 5 -p 2 -q 2 -u 2 -v 2",
    "depthwise_transposed": "-n 2 -c 16 -H 7 -W 9 -k 16 -g 16 -y 7 -x 4 -p 2 -q 1 -u 2 -v 2 -Y 1 -m trans",
    "depthwise_long_rows": "-n 2 -c 12 -H 5 -W 41 -k 12 -g 12 -y 2 -x 19 -q 9 -v 2",
    "depthwise_dilated": "-n 2 -c 8 -H 12 -W 16 -k 8 -g 8 -p 2 -q 4 -l 2 -j 3 -u 2 -v 3",
    "depthwise_large": "-n 5 -c 3 -H 37 -W 52 -k 3 -g 3 -y 9 -x 21 -p 4 -q 17 -l 2 --bias_type float32",
    "depthwise_planes": "-n 5 -c 40 -H 9 -W 7 -k 40 -g 40 -y 5 -x 5 -p 2 -q 2 -u 2 -v 2 --residual_type float32",
    "pointwise_few_channels": "-n 3 -c 16 -H 9 -W 14 -k 16 -y 1 -x 1",
    "one_channel": "-_ 3 -n 2 -c 1 -! 4 -H 5 -W 16 -k 24 -$ 1 -p 1 -q 1",
    "patch_embedding": "-n 2 -c 3 -H 16 -W 40 -k 24 -y 4 -x 4 -u 4 -v 4",
    "depthwise_multiplier": "-n 2 -c 6 -H 9 -W 8 -k 18 -g 6 -p 2 -q 2 -l 2 -j 2",
    "filter_larger_than_image": "-n 2 -c 16 -H 7 -W 7 -k 16 -g 16 -y 13 -x 13 -p 6 -q 6",
    "stem": "-n 2 -c 3 -H 22 -W 24 -k 32 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2",
    "few_filters": "-n 2 -c 32 -H 12 -W 16 -k 3 -p 1 -q 1",
    "transposed": "-n 2 -c 24 -H 5 -W 6 -k 16 -y 4 -x 3 -u 2 -v 2 -p 1 -q 1 -X 1 -m trans",
    "volume": "-_ 3 -n 2 -c 8 -! 5 -H 6 -W 7 -k 16 -$ 1 -p 1 -q 0 -# 2",
    "depthwise_volume": "-_ 3 -n 1 -c 16 -! 6 -H 6 -W 8 -k 16 -g 16 -$ 1 -p 1 -q 1",
    "causal_sequence": "-_ 1 -n 2 -c 16 -W 300 -k 16 -g 16 -x 4 -q 3 --pad_w_after 0",
    "long_sums": "-n 9 -c 8 -H 60 -W 60 -k 8 -p 1 -q 1",
    "many_weights": "-n 5 -c 36 -H 16 -W 16 -k 28 -p 1 -q 1",
    "deep_sums": "-n 1 -c 2048 -H 4 -W 4 -k 8 -p 1 -q 1",
    "epilogue": "-n 2 -c 16 -H 8 -W 10 -k 24 -p 1 -q 1 --alpha 0.5 --beta -2 --bias_type float32 "
    "--scale_type float32 --residual_type float32 --activation silu",
    "narrow_residual": "-n 2 -c 16 -H 8 -W 9 -k 40 -p 1 -q 1 --beta 0.5 --bias_type float32 --residual_type float16 "
    "--activation relu",
    "depthwise_epilogue": "-n 2 -c 16 -H 8 -W 8 -k 16 -g 16 -p 1 -q 1 --bias_type float32 --activation relu",
    "gaps_and_flips": "-n 2 -c 8 -H 6 -W 8 -k 8 -p 1 -q 1 --in_strides 0,1001,-61,0,10,1,430 "
    "--out_strides 0,1000,1,0,-130,16,653 --fil_strides 0,75,9,0,-3,-1,9",
}


def layouts_of(flags):
    return ["", NDHWC if "-_ 3" in flags else "-I NWC -f NWC -O NWC" if "-_ 1" in flags else NHWC]
