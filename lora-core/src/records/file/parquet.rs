//! Parquet, read row by row.

use std::fmt::Display;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use parquet::basic::{ConvertedType, Type as Physical};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

use super::{Fields, Place, Visit, check_record_size, unpacks_too_large};
use crate::error::{Error, Result};
use crate::records::locations::MAX_FILE_BYTES;
use crate::records::meaning::names_images;
use crate::records::values::same_name;
use crate::terminal::printable;
use crate::untrusted::contain_panic;

const MAX_DEPTH: usize = 128;

pub(super) struct Table {
    reader: SerializedFileReader<Bytes>,
    /// For each column that has them.
    class_names: Vec<(String, Vec<String>)>,
}

impl Table {
    pub(super) fn open(path: &Path, bytes: Vec<u8>) -> Result<Self> {
        let reader = guarded(path, || SerializedFileReader::new(Bytes::from(bytes)))?;
        let groups = reader.metadata().row_groups();
        if groups.iter().fold(0_u64, |sum, group| sum.saturating_add(group.total_byte_size() as u64)) > MAX_FILE_BYTES {
            return Err(unpacks_too_large(path));
        }
        let columns = reader.metadata().file_metadata().schema_descr().columns();
        if columns.iter().any(|column| column.path().parts().len() > MAX_DEPTH) {
            return Err(Error::file(
                path,
                format!("has a column that nests deeper than the limit of {MAX_DEPTH} levels"),
            ));
        }
        // `datasets` keeps the names of each `ClassLabel` in the footer.
        let mut footer = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        let described = footer.find(|entry| entry.key == "huggingface").and_then(|entry| entry.value.as_ref());
        let described: Value = described.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let features = described["info"]["features"].as_object().into_iter().flatten();
        let named = features.filter_map(|(column, it)| {
            // A list of classes, such as a sentence's tags, has them one level down.
            let names = [it, &it["feature"], &it[0]].into_iter().find_map(|it| it.get("names"))?;
            Some((column.clone(), serde_json::from_value(names.clone()).ok()?))
        });
        Ok(Self { class_names: named.collect(), reader })
    }

    /// Of the columns that are not wanted, only text is read. Others may be large or of types that the row reader lacks.
    pub(super) fn read(&self, path: &Path, is_wanted: &dyn Fn(&str) -> bool, visit: Visit<'_>) -> Result<()> {
        let (read, others): (Vec<_>, Vec<_>) =
            self.columns().iter().cloned().partition(|it| is_wanted(it.name()) || is_text(it));
        let unread = || others.iter().map(|field| (field.name().to_owned(), Value::Bool(true)));
        if read.is_empty() {
            return visit(Place::Row(1), unread().collect()).map(drop);
        }
        self.rows(path, read, &mut |place, row| {
            let mut bytes = 0;
            let convert =
                |(name, field): (&String, &Field)| (name.clone(), to_json(field, names_images(name), &mut bytes));
            let mut fields: Fields = row.get_column_iter().map(convert).collect();
            check_record_size(path, place, bytes)?;
            if !fields.values().all(Value::is_null) {
                fields.extend(unread());
            }
            Ok(visit(place, fields)?.then_some(bytes))
        })
    }

    /// An image is a column of bytes, or as `datasets` writes it a struct that has them.
    #[cfg(feature = "image")]
    pub(super) fn read_images(
        &self,
        path: &Path,
        is_wanted: &dyn Fn(&str) -> bool,
        visit: super::VisitImage<'_>,
    ) -> Result<bool> {
        let is_bytes =
            |it: &TypePtr| it.is_primitive() && it.get_physical_type() == Physical::BYTE_ARRAY && !is_text(it);
        let is_image = |it: &&TypePtr| is_bytes(it) || (it.is_group() && it.get_fields().iter().any(is_bytes));
        let images: Vec<&TypePtr> = self.columns().iter().filter(is_image).collect();
        let image = match images[..] {
            [] => return Ok(false),
            [only] => only,
            _ => *images
                .iter()
                .find(|it| it.name() == "image")
                .ok_or_else(|| Error::file(path, "has several columns of images; name the one to use \"image\""))?,
        };
        let read =
            self.columns().iter().filter(|it| is_wanted(it.name()) || it.name() == image.name()).cloned().collect();
        self.rows(path, read, &mut |place, row| {
            let mut fields: Fields =
                self.columns().iter().map(|it| (it.name().to_owned(), Value::Bool(true))).collect();
            fields.shift_remove(image.name());
            let mut file = None;
            for (name, field) in row.get_column_iter() {
                match field {
                    _ if name != image.name() => drop(fields.insert(name.clone(), to_json(field, false, &mut 0))),
                    Field::Group(parts) => file = parts.get_column_iter().find_map(|(_, part)| bytes_of(part)),
                    other => file = bytes_of(other),
                }
            }
            let file =
                file.ok_or_else(|| place.error(path, "holds no image, at most the path of one; embed the images"))?;
            visit(place, fields, file).map(|()| Some(file.len()))
        })?;
        Ok(true)
    }

    pub(super) fn class_names(&self, column: &str) -> &[String] {
        self.class_names.iter().find(|(name, _)| same_name(name, column)).map_or(&[], |(_, names)| names)
    }

    fn columns(&self) -> &[TypePtr] {
        self.reader.metadata().file_metadata().schema().get_fields()
    }

    /// `visit` gives the size of what it read from a row, or `None` to stop.
    fn rows(
        &self,
        path: &Path,
        columns: Vec<TypePtr>,
        visit: &mut dyn FnMut(Place, &Row) -> Result<Option<usize>>,
    ) -> Result<()> {
        let name = self.reader.metadata().file_metadata().schema().name();
        let projection = guarded(path, || Type::group_type_builder(name).with_fields(columns).build())?;
        let mut rows = guarded(path, || self.reader.get_row_iter(Some(projection)))?;
        // The sizes in the footer count a repeated value once, so the rows are added up too.
        let mut total = 0;
        for place in (1..).map(Place::Row) {
            let Some(row) = guarded(path, || rows.next().transpose())? else { break };
            let Some(bytes) = visit(place, &row)? else { break };
            total += bytes as u64;
            if total > MAX_FILE_BYTES {
                return Err(unpacks_too_large(path));
            }
        }
        Ok(())
    }
}

fn is_text(column: &TypePtr) -> bool {
    match column.is_group() {
        true => !column.get_fields().is_empty() && column.get_fields().iter().all(is_text),
        false => {
            column.get_physical_type() == Physical::BYTE_ARRAY
                && column.get_basic_info().converted_type() == ConvertedType::UTF8
        }
    }
}

#[cfg(feature = "image")]
fn bytes_of(field: &Field) -> Option<&[u8]> {
    if let Field::Bytes(bytes) = field { Some(bytes.data()) } else { None }
}

fn guarded<T, E: Display>(path: &Path, read: impl FnOnce() -> Result<T, E>) -> Result<T> {
    contain_panic(read).and_then(|result| result.map_err(|error| error.to_string())).map_err(|cause| {
        let cause: String = cause.chars().take(200).collect();
        Error::file(path, format!("cannot be read as Parquet, and may be cut off or damaged: {}", printable(&cause)))
    })
}

/// Converts a value, and adds its size to `bytes`.
fn to_json(field: &Field, holds_images: bool, bytes: &mut usize) -> Value {
    let value = match field {
        Field::ListInternal(list) => {
            list.elements().iter().map(|element| to_json(element, holds_images, bytes)).collect()
        }
        // A column's struct has every key that any row uses, with null where this row has none.
        Field::Group(row) => {
            let present = row.get_column_iter().filter(|(_, field)| !matches!(field, Field::Null));
            Value::Object(
                present
                    .map(|(name, field)| (name.clone(), to_json(field, holds_images || names_images(name), bytes)))
                    .collect(),
            )
        }
        // Some writers do not mark their strings. Bytes that are no text become a list, which no field takes as text.
        Field::Bytes(data) => match str::from_utf8(data.data()) {
            Ok(text) => text.into(),
            Err(_) if holds_images => format!("data:image/*;base64,{}", BASE64_STANDARD.encode(data.data())).into(),
            Err(_) => Value::Array(Vec::new()),
        },
        // Through its shortest decimal, since 4.7 would otherwise widen to 4.699999809265137.
        Field::Float(number) => number.to_string().parse::<f64>().map_or(Value::Null, Value::from),
        Field::Date(_) | Field::TimestampMillis(_) | Field::TimestampMicros(_) | Field::Decimal(_) => {
            contain_panic(|| field.to_json_value()).unwrap_or(Value::Null)
        }
        other => other.to_json_value(),
    };
    *bytes += value.as_str().map_or(1, str::len);
    value
}
