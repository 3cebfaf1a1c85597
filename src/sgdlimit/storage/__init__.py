"""What sgdlimit keeps on disk, and the names and dimensions of the arrays in its results.

The *cache* (`cache`, `cache_index`) holds finished batches of runs, and may be deleted. The *store*
(`store`) holds a finished study as Zarr arrays. It has a group for each *case*, which is one model,
start and dimension (`groups`), or else arrays that span all cases (`grid`). `publishing` moves new
results into a study's folder, whose `manifest` lists them.
"""
