# VBLL and VC against softmax on one layer: under corruption, under attack, and with fewer labels.
x-stress: &stress
  model: timm/resnet18.a1_in1k
  data: cifar10
  image-size: 128
  last-layer: true
  corrupt: true
  fgsm: [0.25, 1]
  stress-rows: 300
  learning-curve: true
steps:
  - fit-head: {<<: *stress, head: vbll, out: stress-vbll}
  - fit-head: {<<: *stress, head: vc, out: stress-vc}
