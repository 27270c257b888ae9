//! Finds the servers' programs, and says what to install where there are none.
//!
//! A candidate counts only once it has run. That weeds out a Postgres that is too old or that the
//! server's user cannot read, a folder of client tools, and the unrelated program called `ntfy`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use nix::unistd::geteuid;

use super::process::{bare, output, server_user, unprivileged};

const OLDEST_POSTGRES: u32 = 14;

/// Where Debian, Homebrew and Red Hat install versions: a folder, and the prefix of its entries.
const VERSIONED: [(&str, &str); 5] = [
    ("/usr/lib/postgresql", ""),
    ("/opt/homebrew/opt", "postgresql"),
    ("/usr/local/opt", "postgresql"),
    ("/home/linuxbrew/.linuxbrew/opt", "postgresql"),
    ("/usr", "pgsql-"),
];

/// Common program folders that cron's `PATH` leaves out.
const USUAL_FOLDERS: [&str; 4] =
    ["/usr/local/bin", "/usr/sbin", "/opt/homebrew/bin", "/home/linuxbrew/.linuxbrew/bin"];

/// The folder that holds `postgres` and `initdb`. `PG_BIN` names it outright.
pub fn find_postgres() -> io::Result<PathBuf> {
    if let Some(folder) = path_in_variable("PG_BIN")? {
        return check_postgres(&folder).map_err(|error| {
            let reader = if server_user().is_some() { ", readable by the user nobody" } else { "" };
            io::Error::other(format!(
                "PG_BIN must name a folder with postgres and initdb{reader}: {error}"
            ))
        });
    }
    let configured = search_path().filter_map(|folder| {
        let mut pg_config = bare(folder.join("pg_config"));
        pg_config.arg("--bindir");
        output(pg_config).ok().map(PathBuf::from)
    });
    let packaged = VERSIONED.iter().flat_map(|(parent, prefix)| versions(parent.as_ref(), prefix));
    let mut folders = search_path().chain(configured).chain(packaged).chain(installed("postgres"));
    folders.find_map(|folder| check_postgres(&folder).ok()).ok_or_else(|| {
        io::Error::other(format!(
            "no Postgres server, {OLDEST_POSTGRES} or later, was found. Install one with `apt-get \
             install postgresql`, `brew install postgresql@18` or `conda install -c conda-forge \
             postgresql`, or set PG_BIN to the folder that holds initdb"
        ))
    })
}

/// An `ntfy` that has the server in it. `NTFY_BIN` names it outright.
pub fn find_ntfy() -> io::Result<PathBuf> {
    if let Some(program) = path_in_variable("NTFY_BIN")? {
        return check_ntfy(&program).map(|()| program).map_err(|error| {
            io::Error::other(format!("NTFY_BIN must name the ntfy server's program: {error}"))
        });
    }
    candidates("ntfy").find(|program| check_ntfy(program).is_ok()).ok_or_else(|| {
        io::Error::other(
            "no ntfy server was found. Install one with `conda install -c conda-forge ntfy` or as \
             https://docs.ntfy.sh/install/ describes, or set NTFY_BIN to the program",
        )
    })
}

/// The paths at which a program of this name may be installed.
pub fn candidates(name: &str) -> impl Iterator<Item = PathBuf> {
    search_path().chain(installed(name)).map(move |folder| folder.join(name))
}

/// Checks the version, and gives `initdb`'s real folder: a folder of symlinks may lack programs.
fn check_postgres(folder: &Path) -> io::Result<PathBuf> {
    let mut folder = fs::canonicalize(folder.join("initdb")).map_err(|error| {
        io::Error::new(error.kind(), format!("{}/initdb: {error}", folder.display()))
    })?;
    folder.pop();
    let mut postgres = unprivileged(folder.join("postgres"));
    postgres.arg("--version");
    let banner = output(postgres)?;
    match major_version(&banner) {
        Some(OLDEST_POSTGRES..) => Ok(folder),
        _ => Err(io::Error::other(format!("{banner} is not {OLDEST_POSTGRES} or later"))),
    }
}

fn check_ntfy(program: &Path) -> io::Result<()> {
    let mut ntfy = bare(program);
    ntfy.args(["serve", "--help"]);
    if output(ntfy)?.contains("--listen-http") {
        return Ok(());
    }
    Err(io::Error::other(format!("{} has no `serve`", program.display())))
}

/// The first number in a text such as `postgres (PostgreSQL) 18beta1`.
fn major_version(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok())
}

fn path_in_variable(variable: &str) -> io::Result<Option<PathBuf>> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(std::path::absolute).transpose()
}

fn search_path() -> impl Iterator<Item = PathBuf> {
    let path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    path.into_iter().filter(|folder| folder.is_absolute()).chain(USUAL_FOLDERS.map(PathBuf::from))
}

/// The `bin` of each entry of `parent` whose name starts with `prefix`, newest version first.
fn versions(parent: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix)).collect();
    names.sort_by_key(|name| std::cmp::Reverse(major_version(name)));
    names.iter().map(|name| parent.join(name).join("bin")).collect()
}

/// Where `tests/support/install-servers` puts programs: in the `target` folder that this binary
/// was built in, or for root, whose checkout the server's user may be unable to read, in
/// `/var/cache`. A folder that another ordinary user owns is not trusted.
fn installed(name: &str) -> Vec<PathBuf> {
    let binary = env::current_exe().unwrap_or_default();
    let in_target = binary.ancestors().skip(2).take(2).map(|target| target.join("servers"));
    in_target
        .chain(["/var/cache/walstep".into()])
        .filter(|folder| {
            fs::metadata(folder).is_ok_and(|it| [0, geteuid().as_raw()].contains(&it.uid()))
        })
        .flat_map(|folder| versions(&folder, name))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_major_version_is_read_from_banners_and_folder_names() {
        assert_eq!(major_version("postgres (PostgreSQL) 15.18 (Debian 15.18-0)"), Some(15));
        assert_eq!(major_version("postgres (PostgreSQL) 18beta1"), Some(18));
        assert_eq!(major_version("postgresql@17"), Some(17));
        assert_eq!(major_version("postgresql"), None);
    }
}
