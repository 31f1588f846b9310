//! Where pip puts ROCm: `_rocm_sdk_core`, among a Python's packages.

use std::env::{split_paths, var_os};
use std::path::{Path, PathBuf};

/// The roots that ROCm would have for each Python that the environment names, nearest first.
pub(crate) fn roots() -> impl Iterator<Item = PathBuf> {
    let list = |name| split_paths(&var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().flat_map(list);
    let user = var_os("HOME").map(|home| Path::new(&home).join(".local"));
    let on_path = list("PATH").into_iter().filter_map(|bin| Some(bin.parent()?.to_owned()));
    let prefixes = environments.chain(user).chain(on_path);
    let packages = list("PYTHONPATH").into_iter().chain(prefixes.flat_map(package_folders));
    // A relative entry would load a library from wherever the program happens to run.
    packages.filter(|folder| folder.is_absolute()).map(|folder| folder.join("_rocm_sdk_core"))
}

fn package_folders(prefix: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"python3"));
    let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
    pythons.sort();
    pythons.into_iter().flat_map(|it| ["site-packages", "dist-packages"].map(|name| it.join(name)))
}
