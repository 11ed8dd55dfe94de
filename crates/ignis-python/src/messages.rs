//! Turns Python's arguments into sends, receives and probes.

#![forbid(unsafe_code)]

use ignis::dynamic::{Communicator, ElementType, Fit, Message, Region, Route, Work};
use ignis::{Source, Tag};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::arguments::shown;
use crate::calls::{Held, view};
use crate::error::invalid;
use crate::natural;
use crate::pending::Returns;
use crate::view::View;
use crate::waiting::duration;

type Any<'py> = Bound<'py, PyAny>;

/// Whether it is a send, the buffer, the peer, and the tag.
pub type MessageArguments<'py> = (bool, Any<'py>, Option<Any<'py>>, Any<'py>);
pub type Messages<'py> = Vec<MessageArguments<'py>>;

/// What a call does with its buffer. A send treats all but `Object` alike.
#[pyclass(frozen, from_py_object, module = "ignis._native", rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Exact,
    UpTo,
    /// Any type will do, as in Gloo.
    UpToBytes,
    /// A send's buffer holds a pickle, and a receive has none.
    Object,
    /// There is no buffer.
    Probe,
}

impl Kind {
    pub fn returns(self, sends: bool) -> Returns {
        match self {
            Self::UpTo | Self::Probe if !sends => Returns::Received,
            Self::Object if !sends => Returns::Object(PyOnceLock::new()),
            _ => Returns::Source,
        }
    }

    pub fn has_buffer(self, sends: bool) -> bool {
        sends || !matches!(self, Self::Object | Self::Probe)
    }
}

pub fn source(peer: Option<Any<'_>>) -> PyResult<Source> {
    peer.map_or(Ok(Source::Any), |peer| natural("peer", &peer).map(Source::Rank))
}

pub fn tag(tag: &Any<'_>) -> PyResult<Tag> {
    static ANY_TAG: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if tag.is(ANY_TAG.import(tag.py(), "ignis._messages", "ANY_TAG")?) {
        return Ok(Tag::Any);
    }
    let bad = |_| invalid(format!("the tag is {}; give a whole number from 0 to 2**32 - 1", shown(tag)));
    tag.extract().map(Tag::Value).map_err(bad)
}

pub fn read(
    comm: &Communicator,
    all: Messages,
    kind: Kind,
    timeout: Option<f64>,
    stream: usize,
) -> PyResult<Held> {
    let timeout = timeout.map(duration).transpose()?;
    let mut views = Vec::with_capacity(all.len());
    let describe = |(sends, buffer, peer, given_tag): MessageArguments<'_>| {
        let view = kind.has_buffer(sends).then(|| view(comm, &buffer, !sends, stream)).transpose()?;
        let route = match (sends, source(peer)?) {
            (true, Source::Rank(peer)) => Route::To(peer),
            (true, Source::Any) => return Err(invalid("a send must name its peer")),
            (false, source) => Route::From(source),
        };
        // A pickle has a type of its own, so that no other bytes are ever unpickled.
        let typed = view.as_ref().filter(|_| kind != Kind::Object);
        let element = typed.map_or_else(|| ElementType::named("pickle", 1), |view| view.element);
        let region = view.as_ref().map_or(Region::EMPTY, View::region);
        let fit = match kind {
            Kind::UpTo if !sends => Fit::UpTo,
            Kind::UpToBytes if !sends => Fit::UpToBytes,
            Kind::Object if !sends => Fit::Allocated { alignment: 1 },
            Kind::Probe if !sends => Fit::Probe,
            _ => Fit::Exact,
        };
        views.extend(view);
        Ok(Message { fit, timeout, ..Message::new(route, tag(&given_tag)?, element, region) })
    };
    let messages = all.into_iter().map(describe).collect::<PyResult<_>>()?;
    Ok((Work::Messages(messages), views))
}
