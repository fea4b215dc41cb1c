# The demo: handwritten digits through a pretrained ResNet, then damaged, and beside patches of photos.
steps:
  - fit-head:
      model: timm/resnet18.a1_in1k
      data: digits
      image-size: 64
      ood: photos=digits:photos
      corrupt: true
      stress-rows: 150
      examples: true
      out: uq-demo
      overwrite: true
