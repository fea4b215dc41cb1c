# Which of DETR's boxes to keep, so as to find 80% of an image's objects.
steps:
  - fit-head:
      model: facebook/detr-resnet-50
      data: voc
      image-size: 320
      out: voc-boxes
