"""The cases in a folder that is laid out as in the Medical Segmentation Decathlon."""

from pathlib import Path

import fedloom

#: The files of one patient's `image` and `label`.
Case = dict[str, Path]


def cases_in(folder: Path) -> list[Case]:
    # The Decathlon's archives have a hidden file of macOS beside some images.
    images = sorted((folder / "imagesTr").glob("[!.]*.nii*"))
    if not images:
        raise fedloom.InputError(f"task.data: {folder} has no NIfTI files in imagesTr/. Name the folder above that.")
    cases = [{"image": image, "label": folder / "labelsTr" / image.name} for image in images]
    for case in cases:
        if not case["label"].is_file():
            raise fedloom.InputError(f"task.data: {case['label']} is missing. Add it, or remove its image.")
    return cases
