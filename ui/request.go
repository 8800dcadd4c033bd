package ui

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kballard/go-shellquote"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/hub"
)

// request is a conversion or, if it names a candidate, a validation.
type request struct {
	convert  *job.Convert
	validate *job.Validate
}

func readRequest(r *http.Request) (request, error) {
	data, err := io.ReadAll(r.Body)
	if err != nil {
		return request{}, err
	}
	return parseRequest(data)
}

func parseRequest(data []byte) (request, error) {
	var kind struct{ Candidate *string }
	_ = json.Unmarshal(data, &kind) // Decode says what is wrong
	parsed := request{convert: &job.Convert{}}
	if kind.Candidate != nil {
		parsed = request{validate: &job.Validate{}}
	}
	return parsed, job.Decode(data, parsed.value())
}

// jobRequest is a *job.Convert or a *job.Validate.
type jobRequest interface {
	Normalize() error
	Options() []job.Option
}

func (r request) value() jobRequest {
	if r.convert != nil {
		return r.convert
	}
	return r.validate
}

// location is a field of a request that names files.
type location struct {
	field string
	name  *string
	// mayBeHub is set where ORG/NAME can mean a repository on the Hub.
	mayBeHub bool
}

func (r request) locations() []location {
	var all []location
	if c, v := r.convert, r.validate; c != nil {
		all = []location{{"source", &c.Source, true}, {"output", &c.Output, false}}
	} else {
		all = []location{{"source", &v.Source, true}, {"candidate", &v.Candidate, true}}
	}
	for _, option := range r.value().Options() {
		if option.IsPath {
			all = append(all, location{option.Key(), option.Field.(*string), option.MayBeHub})
		}
	}
	return slices.DeleteFunc(all, func(l location) bool { return *l.name == "" })
}

// onHub reports whether a resolved location is a repository on the Hub.
func (l location) onHub() bool { return !filepath.IsAbs(*l.name) && !storage.IsURL(*l.name) }

// accept makes a request's paths absolute and fills in its defaults. It refuses wrong options, and paths outside --allow.
func (s *server) accept(ctx context.Context, r request) error {
	if err := s.resolve(ctx, r); err != nil {
		return err
	}
	return r.value().Normalize()
}

func (s *server) resolve(ctx context.Context, r request) (err error) {
	for _, l := range r.locations() {
		if s.Cluster {
			err = l.resolveForCluster()
		} else if err = l.resolveHere(); err == nil && !l.onHub() {
			err = s.allow(ctx, l)
		}
		if err != nil {
			return withField(l.field, err)
		}
	}
	return nil
}

// resolveHere reads a name as a shell in the server's working directory would.
func (l location) resolveHere() (err error) {
	if below, found := strings.CutPrefix(*l.name, "~/"); found {
		home, err := os.UserHomeDir()
		*l.name = filepath.Join(home, below)
		return err
	}
	if l.mayBeHub {
		*l.name, err = source.Absolute(*l.name)
	} else {
		*l.name, err = storage.Absolute(*l.name)
	}
	return err
}

// resolveForCluster looks at no file, since the workers may have other ones.
func (l location) resolveForCluster() (err error) {
	if _, isRepo := hub.Parse(*l.name); isRepo && l.mayBeHub {
		return nil
	}
	if l.onHub() {
		return fmt.Errorf("%s is a relative path: give the full path as the workers see it, or an s3:// URL", *l.name)
	}
	*l.name, err = storage.Absolute(*l.name)
	return err
}

var errUnreadable = errors.New("it is outside the folders that this server may read (--allow)")

// mayRead reports whether the UI itself may open a path. Every such read must ask it first.
func (s *server) mayRead(path string) bool {
	return (!s.Cluster || s.Opener.Roots != nil) && s.Opener.Roots.Allow(path) == nil
}

// allow applies the rules of this server's own worker.
func (s *server) allow(ctx context.Context, l location) error {
	if l.mayBeHub {
		return s.Opener.Allow(ctx, *l.name)
	}
	return s.Opener.Roots.Allow(*l.name)
}

// nonDefaults returns the keys of a normalized request that do not have their default values.
func (r request) nonDefaults() map[string]any {
	keys := keysOf(r.value())
	for _, option := range r.value().Options() {
		if option.IsDefault() {
			delete(keys, option.Key())
		}
	}
	return keys
}

// command returns the command line that submits a normalized request.
func (r request) command() string {
	keys := r.nonDefaults()
	var words []string
	if c := r.convert; c != nil {
		words = []string{"requant", "convert", c.Source, c.Output, "--to", c.To}
	} else {
		words = []string{"requant", "validate", r.validate.Source, r.validate.Candidate}
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if !slices.Contains([]string{"source", "output", "candidate", "to"}, key) {
			words = append(words, flagWords("--"+strings.ReplaceAll(key, "_", "-"), keys[key])...)
		}
	}
	return shellquote.Join(words...)
}

func flagWords(flag string, value any) (words []string) {
	switch value := value.(type) {
	case bool:
		if !value {
			flag += "=false"
		}
		return []string{flag}
	case []any:
		for _, each := range value {
			words = append(words, flagWords(flag, each)...)
		}
		return words
	}
	return []string{flag, fmt.Sprint(value)}
}

// keysOf returns a request as JSON has it, whose keys mirror the flags. Numbers keep their digits.
func keysOf(request any) (keys map[string]any) {
	data, _ := json.Marshal(request) // requests always encode
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	_ = decoder.Decode(&keys)
	return keys
}
