//! The bytes of a state file, which `docs/operations.md` lays out. Numbers are little-endian.
//!
//! The preamble, the header and the blocks each end with a CRC-32 of their own, so that damage is
//! never mistaken for a newer version, and the secret can be read without the rest.

use super::{Content, SecretRecord, Update};
use std::io::{self, Read, Write};

const MAGIC: [u8; 8] = *b"limit_id";
const VERSION: u32 = 1;
/// Stands in place of a length after the last block.
const END: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub content: Content,
    /// Milliseconds since 1970.
    pub saved_at: u64,
    pub secret: SecretRecord,
}

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("it is not a state file")]
    Foreign,
    #[error("it has format version {0}, and this module reads version {VERSION}")]
    Newer(u32),
    #[error("it is cut short")]
    Truncated,
    #[error("it fails its checksum")]
    Corrupt,
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for FormatError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            Self::Truncated
        } else {
            Self::Io(error)
        }
    }
}

pub struct Writer<W> {
    output: W,
    checksum: crc32fast::Hasher,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W, header: &Header) -> io::Result<Self> {
        let mut writer = Self {
            output,
            checksum: crc32fast::Hasher::new(),
        };
        writer.put(&MAGIC)?;
        writer.put(&VERSION.to_le_bytes())?;
        writer.end_section()?;
        writer.put(&(header.content as u32).to_le_bytes())?;
        writer.put(&header.saved_at.to_le_bytes())?;
        writer.put(&header.secret.fingerprint.to_le_bytes())?;
        writer.put(&header.secret.random_secret.unwrap_or_default())?;
        writer.end_section()?;
        Ok(writer)
    }

    pub fn block(&mut self, block: &[u8]) -> io::Result<()> {
        let length = u32::try_from(block.len())
            .ok()
            .filter(|&length| length != END);
        self.put(&length.ok_or(io::ErrorKind::FileTooLarge)?.to_le_bytes())?;
        self.put(block)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.put(&END.to_le_bytes())?;
        self.end_section()?;
        self.output.flush()
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.output.write_all(bytes)
    }

    fn end_section(&mut self) -> io::Result<()> {
        self.output
            .write_all(&std::mem::take(&mut self.checksum).finalize().to_le_bytes())
    }
}

pub struct Reader<R> {
    input: R,
    checksum: crc32fast::Hasher,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Result<(Header, Self), FormatError> {
        let mut reader = Self {
            input,
            checksum: crc32fast::Hasher::new(),
        };
        if reader.take()? != MAGIC {
            return Err(FormatError::Foreign);
        }
        let version = u32::from_le_bytes(reader.take()?);
        reader.end_section()?;
        if version != VERSION {
            return Err(if version > VERSION {
                FormatError::Newer(version)
            } else {
                FormatError::Foreign
            });
        }
        let content = u32::from_le_bytes(reader.take()?);
        let saved_at = u64::from_le_bytes(reader.take()?);
        let fingerprint = u64::from_le_bytes(reader.take()?);
        let random_secret = Some(reader.take()?).filter(|secret| *secret != [0; 32]);
        reader.end_section()?;
        let content = [
            Content::Rates,
            Content::Quotas,
            Content::Records,
            Content::DollarRates,
            Content::DollarQuotas,
            Content::Keyval,
            Content::Fetched,
            Content::Outbox,
        ]
        .into_iter()
        .find(|&known| known as u32 == content)
        .ok_or(FormatError::Foreign)?;
        Ok((
            Header {
                content,
                saved_at,
                secret: SecretRecord {
                    fingerprint,
                    random_secret,
                },
            },
            reader,
        ))
    }

    /// The blocks are known to be sound only once this has returned `Ok`.
    pub fn for_each_block(mut self, visit: impl FnMut(&[u8])) -> Result<(), FormatError> {
        self.read_blocks(visit)?;
        if self.input.read(&mut [0])? == 0 {
            Ok(())
        } else {
            Err(FormatError::Corrupt)
        }
    }

    /// The same where more may follow.
    pub(super) fn read_blocks(&mut self, mut visit: impl FnMut(&[u8])) -> Result<(), FormatError> {
        let mut block = Vec::new();
        while let length = u32::from_le_bytes(self.take()?)
            && length != END
        {
            // The buffer grows with what arrives, so a damaged length reserves nothing.
            block.clear();
            if (&mut self.input)
                .take(length.into())
                .read_to_end(&mut block)?
                < length as usize
            {
                return Err(FormatError::Truncated);
            }
            self.checksum.update(&block);
            visit(&block);
        }
        self.end_section()
    }

    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes)?;
        self.checksum.update(&bytes);
        Ok(bytes)
    }

    fn end_section(&mut self) -> Result<(), FormatError> {
        let mut stored = [0; 4];
        self.input.read_exact(&mut stored)?;
        let is_sound = u32::from_le_bytes(stored) == std::mem::take(&mut self.checksum).finalize();
        if is_sound {
            Ok(())
        } else {
            Err(FormatError::Corrupt)
        }
    }
}

/// Adds one to a series of files.
pub(super) fn write_update(
    output: impl Write,
    header: &Header,
    update: Update<'_>,
) -> io::Result<()> {
    let mut writer = Writer::new(io::BufWriter::new(output), header)?;
    update(&mut |block| writer.block(block))?;
    writer.finish()
}

/// The next of a series of files. `None` at the end, and for one that a crash has cut short.
pub(super) fn read_update(updates: &mut &[u8]) -> Option<(Header, Vec<Vec<u8>>)> {
    let (header, mut reader) = Reader::new(updates).ok()?;
    let mut blocks = Vec::new();
    reader
        .read_blocks(|block| blocks.push(block.to_vec()))
        .ok()?;
    Some((header, blocks))
}
