//! Converts text from a database's encoding to UTF-8, by the server's own table.
//!
//! Encodings such as WIN1252 hold bytes that have no Unicode meaning, and a server that is asked
//! for UTF-8 fails on the first such byte at every attempt. Here the byte stays as it is, as from a
//! SQL_ASCII database: an event shows U+FFFD, and a target database can still store the byte.
//!
//! `encoding_rs` cannot serve here: its tables differ from the server's, and it lacks EUC_TW.

use super::pgoutput::Message;
use super::tuple::Tuple;
use super::{Cursor, malformed};
use crate::error::Result;

#[derive(Debug)]
pub struct Charset {
    /// Each character's bytes as one number, with the character in UTF-8. Sorted by that number.
    characters: Vec<(u32, Box<str>)>,
    /// How many bytes a character has, by its first byte.
    widths: [u8; 256],
}

impl Charset {
    /// Reads the answer of `sql/pg/charset.sql`.
    pub fn parse(pairs: &str) -> Result<Self> {
        let pair = |pair: &str| {
            let (code, utf8) = pair.split_once(':')?;
            let utf8 = trim_zeros(&u64::from_str_radix(utf8, 16).ok()?.to_be_bytes()).to_vec();
            Some((u32::from_str_radix(code, 16).ok()?, String::from_utf8(utf8).ok()?.into()))
        };
        let characters: Option<Vec<(u32, Box<str>)>> = pairs.split(' ').map(pair).collect();
        let mut characters =
            characters.ok_or_else(|| malformed("an unreadable character table"))?;
        characters.sort();
        let multibyte = characters.last().is_some_and(|(code, _)| *code > 0xff);
        let mut widths = [if multibyte { 2 } else { 1 }; 256];
        for (code, _) in &characters {
            if let bytes @ [first, ..] = trim_zeros(&code.to_be_bytes()) {
                widths[usize::from(*first)] = bytes.len() as u8;
            }
        }
        Ok(Charset { characters, widths })
    }

    /// Whether every byte on its own maps to a Unicode character, as in LATIN1.
    pub fn is_complete(&self) -> bool {
        self.characters.iter().map(|(code, _)| *code).eq(0x80..=0xff)
    }

    /// An upper bound on the size of `text` after decoding.
    pub fn decoded_size(text: &[u8]) -> usize {
        text.len() + 2 * text.iter().filter(|byte| !byte.is_ascii()).count()
    }

    /// Appends `text` as UTF-8. Bytes that have no Unicode meaning are appended unchanged.
    pub fn decode(&self, mut text: &[u8], out: &mut Vec<u8>) {
        while let Some(ascii) = text.iter().position(|byte| !byte.is_ascii()) {
            out.extend_from_slice(&text[..ascii]);
            text = &text[ascii..];
            let (character, meaning) = self.first_character(text);
            text = &text[character.len()..];
            match meaning {
                Some(meaning) => out.extend_from_slice(meaning.as_bytes()),
                None => keep_unmapped(character, out),
            }
        }
        out.extend_from_slice(text);
    }

    /// Converts UTF-8 to the database's encoding. Gives `None` if the encoding lacks a letter.
    pub fn encode(&self, text: &str) -> Option<Vec<u8>> {
        let mut encoded = Vec::new();
        for letter in text.chars() {
            let means = |(_, meaning): &&(u32, Box<str>)| meaning.chars().eq([letter]);
            let code = if letter.is_ascii() {
                letter.into()
            } else {
                self.characters.iter().find(means)?.0
            };
            encoded.extend(trim_zeros(&code.to_be_bytes()));
        }
        Some(encoded)
    }

    /// Appends a pgoutput message with its names and values decoded.
    pub fn decode_message(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let cursor = &mut Cursor(payload);
        match Message::parse(payload)? {
            Message::Insert { .. } | Message::Update { .. } | Message::Delete { .. } => {
                out.extend(cursor.bytes(5)?);
                while !cursor.0.is_empty() {
                    out.push(cursor.u8()?);
                    let tuple = Tuple::parse(cursor)?;
                    out.extend(tuple.encoded().0);
                    tuple.cells().for_each(|cell| cell.write(out, |it, out| self.decode(it, out)));
                }
            }
            Message::Relation(relation) => {
                self.decode_names(cursor, 5, 2, out)?;
                out.extend(cursor.bytes(3)?);
                for _ in &relation.attributes {
                    self.decode_names(cursor, 1, 1, out)?;
                    out.extend(cursor.bytes(8)?);
                }
            }
            Message::Type { .. } => self.decode_names(cursor, 5, 2, out)?,
            // Only the prefix is decoded. The content is bytes, which the server never converts.
            Message::Emitted { .. } => self.decode_names(cursor, 10, 1, out)?,
            Message::Origin { .. } => self.decode_names(cursor, 9, 1, out)?,
            Message::Begin { .. } | Message::Commit { .. } | Message::Truncate { .. } => {}
        }
        out.extend_from_slice(cursor.0);
        Ok(())
    }

    /// Copies `fixed` bytes, and then decodes `count` names.
    fn decode_names(
        &self,
        cursor: &mut Cursor<'_>,
        fixed: usize,
        count: usize,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        out.extend(cursor.bytes(fixed)?);
        for _ in 0..count {
            self.decode(cursor.terminated()?, out);
            out.push(0);
        }
        Ok(())
    }

    /// The first character's bytes, and its meaning if any. `text` must not start with ASCII.
    fn first_character<'a>(&self, text: &'a [u8]) -> (&'a [u8], Option<&str>) {
        let width = self.widths[usize::from(text[0])].into();
        let character = &text[..text.iter().take(width).take_while(|it| !it.is_ascii()).count()];
        let code = character.iter().fold(0, |code, &byte| code << 8 | u32::from(byte));
        let found = self.characters.binary_search_by_key(&code, |(code, _)| *code).ok();
        (character, found.map(|index| &*self.characters[index].1))
    }
}

/// Appends a character that has no Unicode meaning. If its bytes, alone or with the bytes before
/// them, would read as some other letter in UTF-8, U+FFFD is appended instead.
fn keep_unmapped(character: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(character);
    let ends_a_letter =
        |end: usize| (2..=end.min(4)).any(|length| str::from_utf8(&out[end - length..end]).is_ok());
    if (start + 1..=out.len()).any(ends_a_letter) {
        out.truncate(start);
        out.extend_from_slice("\u{fffd}".as_bytes());
    }
}

/// A big-endian number without its leading zeros.
fn trim_zeros(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take_while(|&&byte| byte == 0).count()..]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(pairs: &str, text: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        Charset::parse(pairs).unwrap().decode(text, &mut out);
        assert!(out.len() <= Charset::decoded_size(text));
        out
    }

    #[test]
    fn encoding_rs_cannot_stand_in_for_the_servers_table() {
        assert_eq!(encoding_rs::WINDOWS_1252.decode(b"\x81").0, "\u{81}");
        assert_eq!(encoding_rs::Encoding::for_label(b"euc-tw"), None);
    }

    #[test]
    fn a_byte_with_no_meaning_is_kept_and_never_passes_for_a_letter() {
        assert_eq!(decoded("e9:c3a9", b"a\xe9\x81b"), b"a\xc3\xa9\x81b");
        assert_eq!(decoded("e9:c3a9", b"\xd2\xaa"), b"\xd2\xef\xbf\xbd");
        let euc = "a4a2:e38182 8fb0a1:e4b882";
        assert_eq!(decoded(euc, b"\x8f\xb0\xa1\xa4\xa2"), "丂あ".as_bytes());
        assert_eq!(decoded(euc, b"\xf5\xa1\xa4\xa2\xa4\t"), b"\xf5\xa1\xe3\x81\x82\xa4\t");
        assert_eq!(decoded(euc, b"\xc9\xa1"), "\u{fffd}".as_bytes());
    }
}
