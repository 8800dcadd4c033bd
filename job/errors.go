package job

import (
	"errors"
	"fmt"
)

// The types of the application errors that a workflow fails with.
const (
	// ErrorUsage is a request that is wrong whatever the files hold.
	ErrorUsage = "Usage"
	// ErrorRefused is input that requant cannot convert.
	ErrorRefused = "Refused"
	// ErrorGate is a candidate that failed validation. Its details are a Result.
	ErrorGate = "Gate"
	// ErrorFailed is everything else: a fault of the machine or of requant.
	ErrorFailed = "Failed"
)

// MemoryAdvice ends a message about too little memory.
const MemoryAdvice = "allow it more, or try a lower --seq-len or --calibration-samples, or --validate weights"

type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// Refuse formats an error that is the input's fault, so that trying again cannot help.
func Refuse(format string, args ...any) error { return refusal{fmt.Errorf(format, args...)} }

// IsRefusal reports whether err is, or wraps, an error from Refuse.
func IsRefusal(err error) bool { return errors.As(err, new(refusal)) }

// DataError refuses a tensor's values, such as a NaN. When it comes from a job's
// source, it is the only failure that deletes the job's finished units.
type DataError struct {
	error
	File string
}

func (e *DataError) Unwrap() error { return e.error }

// RefuseData formats a DataError. Use it only for a fault that every worker would find.
func RefuseData(file, format string, args ...any) error {
	return &DataError{error: Refuse("%s: %s", file, fmt.Sprintf(format, args...)), File: file}
}

// RefusalDetails are the details of an ErrorRefused.
type RefusalDetails struct {
	BadData bool `json:"bad_data"`
}

// UsageError is a fault in one field of a request.
type UsageError struct {
	// Flag is the field's name as the command line spells it, without dashes.
	Flag    string
	Problem string
}

func (e *UsageError) Error() string { return e.Flag + " " + e.Problem }

func usageErrorf(flag, format string, args ...any) error {
	return &UsageError{Flag: flag, Problem: fmt.Sprintf(format, args...)}
}
