# In the format of MONAI's bundles. It can run code, so a site reads it as it reads the Python files.
keys: [image, label]
classes: 3                         # with the background
crop: [32, 32, 32]

network:
  _target_: UNet
  spatial_dims: 3
  in_channels: 1
  out_channels: "@classes"
  channels: [16, 32, 64]
  strides: [2, 2]
  num_res_units: 1

loss: {_target_: DiceCELoss, to_onehot_y: true, softmax: true, include_background: false}
inferer: {_target_: SlidingWindowInferer, roi_size: "@crop", sw_batch_size: 4, overlap: 0.25, mode: gaussian}

preparation:
  - {_target_: LoadImaged, keys: "@keys", ensure_channel_first: true}
  - {_target_: Orientationd, keys: "@keys", axcodes: RAS, labels: null}
  - {_target_: Spacingd, keys: "@keys", pixdim: [1, 1, 1], mode: [bilinear, nearest]}
  - {_target_: NormalizeIntensityd, keys: image}

augmentation:
  - {_target_: SpatialPadd, keys: "@keys", spatial_size: "@crop"}
  - {_target_: RandSpatialCropd, keys: "@keys", roi_size: "@crop"}
  - {_target_: RandFlipd, keys: "@keys", prob: 0.5, spatial_axis: 0}
  - {_target_: RandScaleIntensityd, keys: image, prob: 0.5, factors: 0.1}
