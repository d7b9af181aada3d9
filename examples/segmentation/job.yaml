# A MONAI U-Net, trained by a federation on each site's NIfTI files. simulation.yaml runs it on one machine.
about: {title: Hippocampus segmentation, purpose: Outline the anterior and the posterior hippocampus in MRI}
requires: ["monai>=1.6", nibabel]
include: [configs/*.yaml]
task:
  name: task.py:Segmentation
  data: site:scans                 # a folder with imagesTr/ and labelsTr/, in which a case's two files have one name
  config: configs/hippocampus.yaml
  validation: 0.2                  # a site's policy.min_examples applies to these cases too
rounds: 40
client:
  optimizer: {name: adam, lr: 0.005}
  schedule: cosine
  epochs: 2
  batch_size: 2
eval: {every: 10}                  # for large volumes of equal size, add batch_size: 1 to save memory
stop: {metric: validation.dice}
out: ../../runs/segmentation
