//! Names of things on the Hub: `hf:owner/name[@revision][/file]`, or a page's address.

use tritpack_ternary::{Error, Result};

const SITES: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// A model repository, or a place in one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) owner: String,
    pub(crate) name: String,
    pub(crate) revision: String,
    /// A file or folder in the repository. Empty for its root.
    pub(crate) path: String,
}

impl Address {
    /// `None` if `source` does not mean the Hub at all.
    pub(crate) fn parse(source: &str) -> Option<Result<Self>> {
        let bare = source.trim_start_matches("https://").trim_start_matches("http://");
        let address = match SITES.iter().find_map(|site| bare.strip_prefix(site)) {
            Some(page) => Self::from_page(page),
            None => Self::from_id(source.strip_prefix("hf:")?.trim_start_matches("//")),
        };
        Some(address.ok_or_else(|| {
            let hint =
                "write `hf:owner/name`, `hf:owner/name@revision` or `hf:owner/name/file.gguf`";
            Error::usage(format!("`{source}` names no model on the Hub"), hint)
        }))
    }

    /// `owner/name`.
    #[cfg(feature = "hub")]
    pub(crate) fn id(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }

    fn from_id(id: &str) -> Option<Self> {
        let (owner, rest) = id.split_once('/')?;
        let (repository, _) = rest.split_once('/').unwrap_or((rest, ""));
        match repository.split_once('@') {
            Some((name, _)) => Self::new(owner, name, &rest[name.len() + 1..]),
            None => Self::new(owner, repository, &format!("main{}", &rest[repository.len()..])),
        }
    }

    fn from_page(page: &str) -> Option<Self> {
        let mut parts = page.split(['?', '#']).next()?.splitn(4, '/');
        let owner = parts.next()?;
        let name = parts.next()?;
        match (owner, parts.next().unwrap_or_default()) {
            ("datasets" | "spaces" | "collections", _) => None,
            (_, "tree" | "blob" | "resolve" | "raw" | "commit") => {
                Self::new(owner, name, parts.next()?)
            }
            _ => Self::new(owner, name.trim_end_matches(".git"), "main"),
        }
    }

    /// `place` is a revision, then any path. Only a pull request's revision has slashes of its own.
    fn new(owner: &str, name: &str, place: &str) -> Option<Self> {
        let parts = place.trim_end_matches('/').split('/').map(|part| {
            percent_encoding::percent_decode_str(part).decode_utf8().ok().map(String::from)
        });
        let parts: Vec<String> = parts.collect::<Option<_>>()?;
        let (revision, path) = parts.split_at_checked(if parts[0] == "refs" { 3 } else { 1 })?;
        let revision = revision.join("/");
        let path = path.join("/");
        (is_word(owner)
            && is_word(name)
            && is_relative(&revision)
            && (path.is_empty() || is_relative(&path)))
        .then(|| Self { owner: owner.into(), name: name.into(), revision, path })
    }
}

#[cfg(feature = "hub")]
pub(crate) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Whether `word` can name an owner or a repository, and so a file too.
pub(crate) fn is_word(word: &str) -> bool {
    is_relative(word) && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

/// Whether `path` stays inside the folder that it is joined to, on every platform.
pub(crate) fn is_relative(path: &str) -> bool {
    path.split('/')
        .all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '\0']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_pasted_addresses_name_the_same_things() {
        for (source, revision, path) in [
            ("hf:o/n", "main", ""),
            ("hf:o/n@v1/dir/f.gguf", "v1", "dir/f.gguf"),
            ("hf:o/n/a@b.gguf", "main", "a@b.gguf"),
            ("hf:o/n@refs/pr/3", "refs/pr/3", ""),
            ("https://huggingface.co/o/n/", "main", ""),
            ("huggingface.co/o/n?library=transformers#usage", "main", ""),
            ("https://huggingface.co/o/n/tree/refs%2Fpr%2F3", "refs/pr/3", ""),
            ("https://hf.co/o/n/resolve/v1/a%20b.gguf?download=true", "v1", "a b.gguf"),
        ] {
            let expected = Address {
                owner: "o".into(),
                name: "n".into(),
                revision: revision.into(),
                path: path.into(),
            };
            assert_eq!(Address::parse(source).unwrap().unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn a_path_is_not_an_address_and_an_address_cannot_leave_the_cache() {
        assert!(Address::parse("owner/name").is_none());
        for source in ["hf:name", "hf:o/..", "hf:o/n@..", "hf:o/n/%2E%2E%2Fx", "hf.co/datasets/o/n"]
        {
            assert!(Address::parse(source).unwrap().is_err(), "{source}");
        }
    }
}
