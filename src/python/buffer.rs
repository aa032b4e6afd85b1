//! The memory of a Python object, by the buffer protocol or by DLPack.
//!
//! Python has no exclusive access. As with `os.readv`, the caller leaves a buffer alone while it is in use; the library
//! only moves these bytes and sums them, so one who does not gets wrong bytes or a refused checksum.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyDict, PyMemoryView};
use pyo3::{ffi, intern};

/// DLPack's device types for the CPU, and for host memory that CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const READ_ONLY_FLAG: u64 = 1;
const COPIED_FLAG: u64 = 2;
const VERSIONED: &CStr = c"dltensor_versioned";

/// Contiguous bytes, which stay where they are while this lives. Any thread may drop it, and takes no GIL for that.
pub struct View {
    start: NonNull<u8>,
    length: usize,
    is_writable: bool,
    _owner: Py<PyAny>,
}

// SAFETY: the bytes belong to no thread.
unsafe impl Send for View {}
// SAFETY: as above, and a shared view only reads.
unsafe impl Sync for View {}

impl View {
    pub fn source(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        // SAFETY: the object is alive, and the GIL is held.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            Self::of_buffer(object)
        } else if let Some(device) = object.getattr_opt(intern!(py, "__dlpack_device__"))? {
            check_device(device.call0()?.extract::<(i32, i32)>()?.0)?;
            Self::of_dlpack(object)
        } else if object.hasattr(intern!(py, "__cuda_array_interface__"))? {
            Err(on_a_device("a GPU"))
        } else {
            let name = object.get_type().name()?;
            Err(PyTypeError::new_err(format!("{name} has neither the buffer protocol nor DLPack")))
        }
    }

    pub fn destination(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let view = Self::source(object)?;
        view.is_writable.then_some(view).ok_or_else(|| PyBufferError::new_err("the buffer is read-only"))
    }

    /// A new `bytes`, to fill before any Python code sees it. Unlike `PyBytes::new_with`, it touches no page
    /// while it holds the GIL.
    pub fn new_bytes(py: Python<'_>, length: usize) -> PyResult<(Bound<'_, PyBytes>, Self)> {
        let bytes = py.get_type::<PyBytes>().call1((length,))?.cast_into::<PyBytes>()?;
        let view = Self { is_writable: true, ..Self::source(&bytes)? };
        Ok((bytes, view))
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    fn new(start: *mut c_void, length: usize, is_writable: bool, owner: Bound<'_, PyAny>) -> PyResult<Self> {
        let start = if length == 0 { Some(NonNull::dangling()) } else { NonNull::new(start.cast()) };
        let start = start.ok_or_else(|| PyBufferError::new_err("the buffer has no memory"))?;
        Ok(Self { start, length, is_writable, _owner: owner.unbind() })
    }

    fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let view = PyMemoryView::from(object).or_else(|error| as_opaque(object).map_err(|_| error))?;
        if !view.getattr(intern!(py, "c_contiguous"))?.is_truthy()? {
            return Err(not_contiguous());
        }
        // Fields' names stand between colons.
        if view
            .getattr(intern!(py, "format"))?
            .extract::<&str>()?
            .split(':')
            .step_by(2)
            .any(|codes| codes.contains('O'))
        {
            return Err(PyBufferError::new_err("the buffer holds references to Python objects, not data"));
        }
        let mut raw = ffi::Py_buffer::new();
        // SAFETY: the GIL is held, and `raw` is released once if it was filled. The memoryview is ours alone, and
        // its own export keeps the memory in place after that.
        let (start, length, is_writable) = unsafe {
            if ffi::PyObject_GetBuffer(view.as_ptr(), &raw mut raw, ffi::PyBUF_SIMPLE) != 0 {
                return Err(PyErr::fetch(py));
            }
            let found = (raw.buf, raw.len as usize, raw.readonly == 0);
            ffi::PyBuffer_Release(&raw mut raw);
            found
        };
        Self::new(start, length, is_writable, view.into_any())
    }

    /// The capsule is not renamed, so its own destructor gives the tensor back.
    fn of_dlpack(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = export(object)?;
        let (tensor, flags) = if capsule.is_valid_checked(Some(VERSIONED)) {
            let managed = capsule.pointer_checked(Some(VERSIONED))?.cast::<Versioned>();
            // SAFETY: every version starts with its major number.
            if unsafe { managed.cast::<u32>().read() } != 1 {
                return Err(PyBufferError::new_err("only version 1 of DLPack is known"));
            }
            // SAFETY: this is that version's layout, and the capsule keeps it alive.
            let managed = unsafe { managed.as_ref() };
            (&managed.tensor, managed.flags)
        } else {
            // SAFETY: a capsule of this name holds a `DLManagedTensor`, which starts with its tensor.
            (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }, 0)
        };
        check_device(tensor.device_type)?;
        let (start, length) = (tensor.data.wrapping_byte_add(tensor.byte_offset as usize), tensor.length()?);
        Self::new(start, length, flags & (READ_ONLY_FLAG | COPIED_FLAG) == 0, capsule.into_any())
    }
}

/// numpy exports no type that `struct` lacks, such as datetime64 or bfloat16, but does export the same items as bytes.
fn as_opaque<'py>(array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyMemoryView>> {
    PyMemoryView::from(&array.call_method1("view", (format!("V{}", array.getattr("itemsize")?),))?)
}

fn export<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyCapsule>> {
    let py = object.py();
    let is_set = |name| object.getattr_opt(name)?.map_or(Ok(false), |value| value.is_truthy());
    // PyTorch refuses a tensor that is lazily conjugated, but exports one that is lazily negated with the wrong sign.
    if object.getattr_opt(intern!(py, "is_neg"))?.map_or(Ok(false), |is_neg| is_neg.call0()?.is_truthy())? {
        return Err(PyBufferError::new_err("the tensor has its negative bit set; see Tensor.resolve_neg"));
    }
    // PyTorch exports a parameter only once it is detached, which shares its memory.
    let object = if is_set(intern!(py, "requires_grad"))? { &object.call_method0("detach")? } else { object };
    let options = PyDict::new(py);
    options.set_item(intern!(py, "max_version"), (1, 0))?;
    let capsule = match object.call_method(intern!(py, "__dlpack__"), (), Some(&options)) {
        // Producers from before version 1 take no such argument.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => object.call_method0("__dlpack__"),
        capsule => capsule,
    };
    Ok(capsule?.cast_into()?)
}

fn check_device(device_type: i32) -> PyResult<()> {
    match HOST_DEVICES.contains(&device_type) {
        true => Ok(()),
        false => Err(on_a_device(&format!("a GPU or another device (DLPack's type {device_type})"))),
    }
}

fn on_a_device(device: &str) -> PyErr {
    PyBufferError::new_err(format!(
        "the buffer is on {device}, and rocewell moves only host memory; use a CPU buffer, and copy that"
    ))
}

fn not_contiguous() -> PyErr {
    PyBufferError::new_err(
        "the buffer is not contiguous in C order; see numpy.ascontiguousarray or Tensor.contiguous",
    )
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps these bytes in place. See the module's comment for other access to them.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl AsMut<[u8]> for View {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.is_writable, "only a destination is written");
        // SAFETY: as for `as_ref`, and their owner lets them be written.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

/// `DLManagedTensorVersioned` of dlpack.h.
#[repr(C)]
struct Versioned {
    _version: [u32; 2],
    _context_and_deleter: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    _device_id: i32,
    dimensions: i32,
    _type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null stands for C order.
    strides: *const i64,
    byte_offset: u64,
}

impl Tensor {
    /// In bytes, if it is contiguous.
    fn length(&self) -> PyResult<usize> {
        let bits = i64::from(self.bits) * i64::from(self.lanes);
        if bits % 8 != 0 {
            return Err(PyBufferError::new_err(
                "the tensor's elements are not whole bytes; view it as uint8",
            ));
        }
        let (mut count, mut is_contiguous) = (1i64, true);
        for axis in (0..self.dimensions.max(0) as usize).rev() {
            // SAFETY: each has an entry for each dimension, unless `strides` is null.
            let (extent, stride) = unsafe {
                (*self.shape.add(axis), (!self.strides.is_null()).then(|| *self.strides.add(axis)))
            };
            is_contiguous &= extent == 1 || stride.is_none_or(|stride| stride == count);
            count = count.saturating_mul(extent);
        }
        let length = count.checked_mul(bits / 8).and_then(|length| usize::try_from(length).ok());
        length.filter(|length| is_contiguous || *length == 0).ok_or_else(not_contiguous)
    }
}
