//! The guest's kernel and initramfs, made once from Debian's packages and then cached.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::apt::Archive;
use crate::process::{Run, find};
use crate::{command, workspace};

const INIT: &str = include_str!("../../guest/init.sh");

/// Metapackages that lead to Linux 6.12: Debian 12's, then Debian 13's.
const KERNELS: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];

const MODULES: &str = "virtio_pci virtio_console 9pnet_virtio 9p overlay dummy veth sch_netem \
                       crc32_generic crc32c_generic ib_uverbs rdma_ucm rdma_rxe";

/// Returns the folder that holds `vmlinuz` and `initrd`.
pub(super) fn prepare() -> Result<PathBuf> {
    let mut recipe = DefaultHasher::new();
    (INIT, KERNELS, MODULES).hash(&mut recipe);
    let cache = workspace::cache("guest")?;
    let image = cache.join(format!("{:016x}", recipe.finish()));

    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    if !image.exists() {
        eprintln!("Making the guest's image in {}", image.display());
        // The lock makes one name enough, and the next run clears what an interrupted one left.
        let scratch = cache.join("scratch");
        if scratch.exists() {
            fs::remove_dir_all(&scratch)?;
        }
        fs::rename(build(&scratch).context("cannot make the guest's image")?, &image)?;
        fs::remove_dir_all(&scratch)?;
    }
    Ok(image)
}

fn build(scratch: &Path) -> Result<PathBuf> {
    let [root, initrd, image] = ["root", "initrd", "image"].map(|name| scratch.join(name));
    for folder in [&initrd.join("bin"), &initrd.join("modules"), &image] {
        fs::create_dir_all(folder)?;
    }
    let release = unpack(scratch, &root)?;
    fs::copy(root.join(format!("boot/vmlinuz-{release}")), image.join("vmlinuz"))?;

    copy_modules(&root, &release, &initrd.join("modules"))?;
    let busybox = ["bin/busybox", "usr/bin/busybox"].map(|file| root.join(file));
    fs::copy(busybox.iter().find(|file| file.exists()).context("no busybox")?, initrd.join("bin/busybox"))?;
    fs::write(initrd.join("init"), INIT)?;
    fs::set_permissions(initrd.join("init"), fs::Permissions::from_mode(0o755))?;
    let mut pack = command!("bash", "-c", "set -o pipefail; find . | cpio --quiet --create --format=newc");
    pack.current_dir(&initrd).stdout(File::create(image.join("initrd"))?).run()?;
    Ok(image)
}

/// Puts a kernel and busybox under `root`, and returns the kernel's release. Neither is installed, since
/// that would change how the host boots.
fn unpack(scratch: &Path, root: &Path) -> Result<String> {
    const HOW: &str = "the guest needs Debian 12 or later on x86-64; a Debian container will do";
    ensure!(cfg!(target_arch = "x86_64") && find("apt-get").is_some(), HOW);
    let archive = Archive::open(scratch.join("apt"))?;
    let mut packages = KERNELS.iter().flat_map(|kernel| archive.dependencies(kernel));
    let release = packages.find_map(|package| Some(package.strip_prefix("linux-image-")?.to_owned()));
    let release = release.with_context(|| format!("apt offers neither {}: {HOW}", KERNELS.join(" nor ")))?;
    archive.unpack(&[&format!("linux-image-{release}"), "busybox-static"], root)?;
    if !root.join("lib").exists() {
        symlink("usr/lib", root.join("lib"))?;
    }
    Ok(release)
}

/// Copies the modules and all that they need, and lists them in `order` as they must be loaded.
fn copy_modules(root: &Path, release: &str, to: &Path) -> Result<()> {
    let tool = |name| find(name).with_context(|| format!("{name} is missing; it is part of kmod"));
    command!(tool("depmod")?, "--basedir", root, release).read()?;
    let mut modprobe = command!(tool("modprobe")?, "--dirname", root, "--set-version", release);
    modprobe.args(["--config=/dev/null", "--all", "--show-depends"]).args(MODULES.split_whitespace());

    let plan = modprobe.read()?;
    let mut order = Vec::new();
    for file in plan.lines().filter_map(|line| line.trim_end().strip_prefix("insmod ")) {
        let name = file.rsplit('/').next().unwrap_or(file).trim_end_matches(".xz");
        if !order.contains(&name) {
            order.push(name);
            let mut expand = command!("xz", "--decompress", "--stdout", "--force", file);
            expand.stdout(File::create(to.join(name))?).run()?;
        }
    }
    Ok(fs::write(to.join("order"), order.join("\n"))?)
}
