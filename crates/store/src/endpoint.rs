//! Where a store is and how to be let in.

use crate::url::Url;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{crypto::ring::sign::any_supported_type, sign::CertifiedKey};
use std::time::Duration;

#[derive(Clone)]
pub struct Endpoint {
    pub(crate) url: Url,
    /// PEM. Without it, the system's authorities are trusted.
    pub(crate) authorities: Option<Vec<u8>>,
    /// The client's certificates and key, as PEM.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
    /// How long a call may take.
    pub(crate) timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAccess {
    #[error("the URL holds a password too; keep one of them")]
    TwoPasswords,
    #[error("expected the password as one line of UTF-8 text")]
    Password,
    #[error("a user needs a password: write USER:PASSWORD@, :PASSWORD@ or add password_file=")]
    UserWithoutPassword,
    #[error("it needs a URL with TLS: rediss://, rediss+cluster:// or rediss+sentinel://")]
    NoTls,
    #[error("expected one or more certificates in PEM format")]
    Authorities,
    #[error("expected the certificate's own private key, in PEM format and without a passphrase")]
    Key,
}

impl Endpoint {
    pub fn new(url: Url, timeout: Duration) -> Self {
        Self {
            url,
            authorities: None,
            identity: None,
            timeout,
        }
    }

    /// Takes the password from a file's contents. A byte-order mark and line ends do not count.
    pub fn set_password(&mut self, file: &[u8]) -> Result<(), BadAccess> {
        let text = str::from_utf8(without_bom(file)).map_err(|_| BadAccess::Password)?;
        let password = text.trim_matches(['\r', '\n']);
        if password.is_empty() || password.contains(['\n', '\0']) {
            return Err(BadAccess::Password);
        }
        self.url
            .password
            .replace(password.to_owned())
            .map_or(Ok(()), |_| Err(BadAccess::TwoPasswords))
    }

    /// Trusts only the certificates in a PEM file's contents.
    pub fn set_authorities(&mut self, file: &[u8]) -> Result<(), BadAccess> {
        if !self.url.uses_tls {
            return Err(BadAccess::NoTls);
        }
        let pem = without_bom(file);
        let mut trusted = RootCertStore::empty();
        let are_sound = CertificateDer::pem_slice_iter(pem)
            .all(|read| read.is_ok_and(|one| trusted.add(one).is_ok()));
        if !are_sound || trusted.is_empty() {
            return Err(BadAccess::Authorities);
        }
        self.authorities = Some(pem.to_vec());
        Ok(())
    }

    /// Shows the server a certificate, from the contents of PEM files. One file may hold both.
    pub fn set_identity(&mut self, certificates: &[u8], key: &[u8]) -> Result<(), BadAccess> {
        if !self.url.uses_tls {
            return Err(BadAccess::NoTls);
        }
        let certificates = without_bom(certificates);
        let key = without_bom(key);
        let chain = CertificateDer::pem_slice_iter(certificates)
            .collect::<Result<Vec<_>, _>>()
            .ok();
        let chain = chain
            .filter(|chain| !chain.is_empty())
            .ok_or(BadAccess::Authorities)?;
        let private = PrivateKeyDer::from_pem_slice(key).map_err(|_| BadAccess::Key)?;
        let pair = CertifiedKey::new(
            chain,
            any_supported_type(&private).map_err(|_| BadAccess::Key)?,
        );
        // Any other error is a certificate that only the server can read, such as one of X.509
        // version 1.
        if pair.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
            return Err(BadAccess::Key);
        }
        self.identity = Some((certificates.to_vec(), key.to_vec()));
        Ok(())
    }

    /// For when all is set. Without a password the client would silently act as the default user.
    pub fn check(&self) -> Result<(), BadAccess> {
        match self.url {
            Url {
                user: Some(_),
                password: None,
                ..
            } => Err(BadAccess::UserWithoutPassword),
            _ => Ok(()),
        }
    }
}

fn without_bom(file: &[u8]) -> &[u8] {
    file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)
}
