"""Tests arrays that are indexed by the plate of a row-filtered table."""

import h5py
import numpy as np
import pytest
from PIL import Image

TABLE = "name,group,z\na,p,1\nb,q,1\nc,p,0\nd,q,1\ne,p,1\n"
VALUES = np.array([0.5, 1.5, 2.5, 3.5, 4.5])
NODES = "nodes: {m: 'normal(0, 3)', y: {dist: 'normal(m, 1)', observed: v}}"


@pytest.mark.parametrize("key", ["", "key: name"])
def test_batch_group_selects_matching_array_rows(write_spec, pgm, key):
    spec = write_spec(
        f"data: {{t: {{file: t.csv, where: z > 0, {key}}}, v: {{file: v.txt, plate: [t]}}}}\n{NODES}", t=TABLE
    )
    np.savetxt("v.txt", VALUES)
    pgm("batch", spec, "--by", "group", "--out", "fits", "--jobs", 1)
    for group, indices in {"p": [0, 4], "q": [1, 3]}.items():
        with h5py.File(f"fits/{group}/posterior.nc") as file:
            assert file["observed_data/y"][()].tolist() == VALUES[indices].tolist()


@pytest.mark.parametrize("mask_file", ["mask.txt", "mask.npy", "mask.png"])
def test_simulation_writes_filtered_mask(write_spec, pgm, mask_file):
    array_source = f"{{file: v.txt, plate: [t], mask: {mask_file}}}"
    spec = write_spec(f"data: {{t: {{file: t.csv, where: z > 0}}, v: {array_source}}}\n{NODES}", t=TABLE)
    mask = np.array([True, True, True, False, True])
    np.savetxt("v.txt", VALUES)
    np.savetxt("mask.txt", mask)
    np.save("mask.npy", mask)
    Image.fromarray(mask[None]).save("mask.png")
    pgm("simulate", spec, "--out", "simulated", "--no-plots")
    observations = np.loadtxt("simulated/v.txt")[[0, 1, 3]]
    expected = -0.5 * (observations**2 + np.log(2 * np.pi)).sum()
    assert pgm("logp", spec, "m=0", "--data-dir", "simulated", "--json")["terms"]["y"] == pytest.approx(
        expected
    )
