//! Keeps the author's local paths and credentials out of a file that is to be shared.
//!
//! Trainers fill a card with whatever they were given to load. Only the text is judged and never
//! the disk, so a card gives the same keys on every machine.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

/// The parameters of an address that only select what is shown. Any other may be a token.
const PLAIN_PARAMETERS: &[&str] = &[
    "abstract_id",
    "download",
    "format",
    "hl",
    "id",
    "lang",
    "language",
    "page",
    "plain",
    "raw",
    "ref",
    "rev",
    "revision",
    "tab",
    "usp",
    "v",
    "version",
];

fn any_of(patterns: &[&str]) -> Regex {
    Regex::new(&patterns.join("|")).expect("the patterns are valid")
}

static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    // The scheme, the user and password, the host and path, the query, and the fragment.
    any_of(&[
        r#"(?i)\b(https?|s?ftp|ssh|git|s3|gs|hf)://([^\s/?#]*@)?([^\s?#<>"]*)(\?[^\s#<>")]*)?(#[^\s<>")]*)?"#,
    ])
});

static CREDENTIAL: LazyLock<Regex> = LazyLock::new(|| {
    any_of(&[
        // A password with a slash in it, which ends the host too early for `ADDRESS`.
        r"://[^\s/:\[]*:\d*[^\s\d/]\S*@",
        r"\b(hf_|gh[pousr]_|github_pat_|glpat-)[A-Za-z0-9_-]{20,}",
        r"(?i:(token|secret|password|api_?key|signature)=\S)",
    ])
});

/// What is private in any text, outside its addresses.
static IN_PROSE: LazyLock<Regex> = LazyLock::new(|| {
    any_of(&[
        r#"(^|[\s"'`(\[=:,;])(/[^\s/]+/|\.\.?[/\\]|~([A-Za-z_][\w.-]*)?[/\\]|[A-Za-z]:[/\\]|\\\\\w)"#,
        r"(?i:\bfile:[/\\])",
        r"\$\{?[A-Z_]+\}?/|%[A-Za-z_]+%[/\\]",
        r"(?i:\w\.(jsonl|csv|tsv|parquet|arrow|xlsx?|sqlite|pkl|np[yz]|ckpt|pth?)\b)",
        r"(?i:[/\\][^\s/\\]+\.(json|txt|ya?ml|bin|safetensors|gguf|zip|tar|gz|zst)\b)",
        // A user and password without a scheme, and a path on another host as scp names it.
        r"[^\s:]:[^\s:@]+@[\w-]+\.\w|\w@[\w.-]+:[\w/~]",
    ])
});

/// What is a path as a whole value, although a sentence might hold it.
static AS_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    any_of(&[
        r"(^|:)/\S|^~[A-Za-z_]*$|^\.\w|^\.\.?$",
        r"^\S*\w\\\w\S*$|^[^\s./]+/\S*/\S*$|^\S+/$",
        r"(?i:^\S+\.(json|txt|ya?ml|bin|safetensors|gguf|zip|tar|gz|zst)$)",
        r"(?i:^(cache|checkpoints?|ckpts?|data|datasets?|experiments?|home|logs?|mnt|models?|out|outputs?|results?|runs?|saved_models|saves?|scratch|tmp|weights|workspace)/\S+$)",
        r"^\S+/(checkpoint|epoch|step|global_step)[-_]?\d+$",
    ])
});

/// The Hub's way to link to the licence in a model's own repository.
static LICENCE_FILE: LazyLock<Regex> =
    LazyLock::new(|| any_of(&[r"(?i)^(\./)?licen[cs]e[\w.-]*$"]));

/// `text` without the credentials in its addresses, unless it holds a local path or another secret.
pub(super) fn public(text: &str) -> Option<String> {
    let cleaned = ADDRESS.replace_all(text, without_credentials);
    let rest = ADDRESS.replace_all(&cleaned, "address");
    let is_local = IN_PROSE.is_match(&rest) || AS_VALUE.is_match(rest.trim());
    let is_private = (is_local && !LICENCE_FILE.is_match(text)) || CREDENTIAL.is_match(&cleaned);
    (!is_private).then(|| cleaned.into_owned())
}

fn without_credentials(address: &Captures) -> String {
    let part = |number| address.get(number).map_or("", |part| part.as_str());
    let is_plain = |parameter: &&str| {
        !parameter.contains([';', '@'])
            && PLAIN_PARAMETERS.contains(&parameter.split('=').next().unwrap_or_default())
    };
    let parameters = part(4).trim_start_matches('?').split('&');
    let query = parameters.filter(is_plain).collect::<Vec<_>>().join("&");
    let mark = if query.is_empty() && part(4) != "?" { "" } else { "?" };
    let fragment = if part(5).contains(['=', '@']) { "" } else { part(5) };
    // What looks like a port and is none is the start of a password.
    let host = part(3).split('/').next().unwrap_or_default();
    let port = host.rsplit_once(':').filter(|_| !host.ends_with(']')).map(|(_, port)| port);
    if port.is_some_and(|port| port.starts_with(|c: char| !c.is_ascii_digit())) {
        return address[0].to_owned();
    }
    format!("{}://{}{mark}{query}{fragment}", part(1), part(3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_secrets_are_left_out() {
        for text in [
            "/base",
            "/home/me/my model",
            "./out",
            "../base",
            "~/models/x",
            "~me/x",
            r"C:\Users\me\base",
            "d:/base",
            r"\\server\share",
            r"runs\best",
            "file:///srv/base",
            "FILE://host/base",
            "$HOME/base",
            "data/patients",
            "clinic/2026/patients",
            "patients.jsonl",
            "my data/patients.json",
            "tuned/checkpoint-500",
            "base_model:finetune:/base",
            "Tuned from `/home/me/base` for a day.",
            "Trained on patients.csv.",
            "me:secret@git.example.org/x",
            "git@git.example.org:me/x",
            "postgres://me:secret@db/x",
            "https://me:se/cret@example.org/x",
            "https://me:se#cret@example.org/x",
            "example.org/x?token=secret",
            "https://example.org/hf_abcdefghijklmnopqrstuvwxyz",
        ] {
            assert_eq!(public(text), None, "{text}");
        }
    }

    #[test]
    fn an_address_loses_its_credentials() {
        for (text, wanted) in [
            ("https://me:p@ss@example.org:8/x", "https://example.org:8/x"),
            ("https://example.org/x?sig=a&id=7#key=b", "https://example.org/x?id=7"),
            ("See [it](HTTP://t@example.org/?a) now", "See [it](HTTP://example.org/) now"),
        ] {
            assert_eq!(public(text).as_deref(), Some(wanted));
        }
    }

    #[test]
    fn all_else_is_unchanged() {
        for text in [
            "tiiuae/Falcon-E-1B-Base",
            "meta-llama/Llama-3.2-1B",
            "base_model:quantized:owner/name",
            "llama.cpp",
            "LICENSE.txt",
            "./LICENSE",
            "10.57967/hf/0003",
            "Me <me@example.org>",
            "https://example.org/@me/data/terms.txt?lang=en#use",
            "~2B weights, and/or en/fr/de at 9 tokens/s; see config.json: a \\ b / c\n",
        ] {
            assert_eq!(public(text).as_deref(), Some(text));
        }
    }
}
