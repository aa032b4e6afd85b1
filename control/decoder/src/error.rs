use arrow_schema::ArrowError;
use parquet::errors::ParquetError;
use rocewell_wire::arrow::TicketError;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error(transparent)]
    Ticket(#[from] TicketError),
    #[error("the table has no column {name:?}; it has {names:?}")]
    NoColumn { name: String, names: Vec<String> },
    #[error("the table has several columns named {0:?}")]
    Ambiguous(String),
    #[error("the table cannot be decoded: {0}")]
    Damaged(String),
}

impl From<ArrowError> for DecodeError {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::ParquetError(cause) => Self::Damaged(cause),
            other => Self::Damaged(other.to_string()),
        }
    }
}

impl From<ParquetError> for DecodeError {
    fn from(error: ParquetError) -> Self {
        Self::Damaged(error.to_string())
    }
}
