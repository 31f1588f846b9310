//! Replacing a file.
#![cfg(unix)]

use pagequilt_files::replace;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

fn empty_folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    folder
}

#[test]
fn a_failed_write_leaves_the_earlier_file_and_nothing_else() {
    let folder = empty_folder("failed");
    fs::write(folder.join("kept"), "earlier").unwrap();
    for name in ["kept", "new"] {
        let fail = |out: &mut dyn io::Write| out.write_all(b"half").and(Err(io::Error::other("")));
        assert!(replace(&folder.join(name), fail).is_err());
    }
    assert_eq!(fs::read(folder.join("kept")).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
}

#[test]
fn a_link_stays_a_link_and_its_file_keeps_its_permissions() {
    let folder = empty_folder("linked");
    let [link, file] = ["link", "file"].map(|name| folder.join(name));
    symlink("file", &link).unwrap();
    replace(&link, |out| out.write_all(b"first")).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    replace(&link, |out| out.write_all(b"2nd")).unwrap();
    assert!(link.is_symlink() && fs::read(&file).unwrap() == b"2nd");
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o640);

    symlink("circle", folder.join("circle")).unwrap();
    assert!(replace(&folder.join("circle"), |_| Ok(())).is_err());
}

#[test]
fn a_pipe_is_written_to() {
    let (mut reader, writer) = io::pipe().unwrap();
    let path = format!("/dev/fd/{}", writer.as_raw_fd());
    replace(Path::new(&path), |out| out.write_all(b"through")).unwrap();
    drop(writer);
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text, "through");
}
