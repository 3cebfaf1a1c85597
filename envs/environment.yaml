# For 'snakemake --sdm conda'. The jobs bring sgdlimit itself.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - cryptography==51.0.1
      - dask==2026.11.0
      - dask-jobqueue==0.9.0
      - distributed==2026.11.0
      - h5netcdf==1.9.0
      - h5py==3.16.0
      - jinja2==3.1.6
      - latex2mathml==3.81.1
      - lazy-loader==0.6
      - llvmlite==0.50.0
      - matplotlib==3.11.2
      - numba==0.68.1
      - numpy==2.5.5
      - pandas==3.1.2
      - psutil==7.2.2
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - scipy==1.18.1
      - snakemake==9.27.2
      - tabulate==0.10.0
      - tqdm==4.70.2
      - xarray==2026.12.0
      - zarr==3.4.2
