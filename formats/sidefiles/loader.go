package sidefiles

import (
	"bytes"
	"encoding/json"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/internal/jsontext"
)

// LoaderFiles returns the files, other than the main weights and the config, that a loader of the folder reads:
// the tokenizer, templates and settings, the modules of sentence-transformers, and remote code with its imports.
func (f *Folder) LoaderFiles() []string {
	found := fileSet{f, map[string]bool{}}
	for _, name := range f.List(".") {
		switch {
		case isLoaderName(name):
			found.add(name)
		case processorFolder.MatchString(name):
			found.addMatching(name, isLoaderName)
		}
	}
	found.addMatching("additional_chat_templates", func(name string) bool { return path.Ext(name) == ".jinja" })
	// Mistral's own config has a name that people also give to their training settings.
	if bytes.Contains(f.text("params.json"), []byte(`"n_layers"`)) {
		found.add("params.json")
	}
	found.addModules()
	found.addCode("custom_generate/generate.py")
	found.add("custom_generate/requirements.txt")
	for _, code := range f.RemoteCode() {
		found.addCode(code)
	}
	return slices.Sorted(maps.Keys(found.paths))
}

// RemoteCode returns the Python files that the folder's configs name, whether or not they are there.
func (f *Folder) RemoteCode() (files []string) {
	for _, name := range f.List(".") {
		if name != checkpoint.ConfigName && name != "tokenizer_config.json" && !IsProcessorConfig(name) {
			continue
		}
		text := f.text(name)
		if !bytes.Contains(text, []byte(`"auto_map"`)) && !bytes.Contains(text, []byte(`"custom_pipelines"`)) {
			continue
		}
		var config any
		decoder := json.NewDecoder(bytes.NewReader(jsontext.Standard(text)))
		decoder.UseNumber()
		_ = decoder.Decode(&config) // a damaged config names nothing, and is refused when it is copied
		for _, class := range namedClasses(config, false) {
			// ORG/NAME--module.Class is code in another repository.
			if strings.Contains(class, ".") && !strings.Contains(class, "--") {
				files = append(files, moduleOf(class))
			}
		}
	}
	slices.Sort(files)
	return slices.Compact(files)
}

// namedClasses collects the strings under the keys that name classes, at any depth of a config.
func namedClasses(value any, isUnderKey bool) (classes []string) {
	switch value := value.(type) {
	case string:
		if isUnderKey {
			return []string{value}
		}
	case []any:
		for _, element := range value {
			classes = append(classes, namedClasses(element, isUnderKey)...)
		}
	case map[string]any:
		for key, member := range value {
			classes = append(classes, namedClasses(member, isUnderKey || key == "auto_map" || key == "impl")...)
		}
	}
	return classes
}

// moduleOf turns package.module.Class into package/module.py.
func moduleOf(class string) string {
	return strings.ReplaceAll(strings.TrimSuffix(class, path.Ext(class)), ".", "/") + ".py"
}

// fileSet collects files that exist in a folder.
type fileSet struct {
	*Folder
	paths map[string]bool
}

// add reports whether the file exists and is new to the set. No config can pull in a hidden file.
func (s fileSet) add(relative string) bool {
	if s.paths[relative] || strings.Contains("/"+relative, "/.") || !s.HasFile(relative) {
		return false
	}
	s.paths[relative] = true
	return true
}

func (s fileSet) addMatching(folder string, matches func(name string) bool) {
	for _, relative := range s.List(folder) {
		if matches(path.Base(relative)) {
			s.add(relative)
		}
	}
}

// addModules adds the folders and the code that modules.json of sentence-transformers lists.
func (s fileSet) addModules() {
	var modules []struct{ Path, Type string }
	// a damaged list names nothing, and is refused when it is copied
	_ = json.Unmarshal(s.text("modules.json"), &modules)
	for _, module := range modules {
		if folder := path.Clean(module.Path); folder != "." {
			s.addMatching(folder, func(name string) bool { return moduleFile.MatchString(name) || isLoaderName(name) })
		}
		s.addCode(moduleOf(module.Type))
	}
}

var (
	relativeImport  = regexp.MustCompile(`(?m)^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*\)|.*)`)
	vocabularyNames = regexp.MustCompile(`(?i)vocab_files_names\b[^=\n]*=\s*\{[^}]*\}`)
	identifier      = regexp.MustCompile(`\w+`)
	quotedFileName  = regexp.MustCompile(`["']([\w./-]+\.\w+)["']`)
)

// addCode adds a Python file, the files that it imports from the folder, and the vocabularies that it declares.
func (s fileSet) addCode(relative string) {
	if !s.add(relative) {
		return
	}
	code := string(s.text(relative))
	if folder := path.Dir(relative); folder != "." {
		s.addCode(path.Join(folder, "__init__.py"))
	}
	for _, statement := range relativeImport.FindAllStringSubmatch(code, -1) {
		dots, module, names := statement[1], statement[2], statement[3]
		base := path.Join(relative, strings.Repeat("../", len(dots)), strings.ReplaceAll(module, ".", "/"))
		s.addCode(base + ".py")
		s.addCode(path.Join(base, "__init__.py"))
		for _, name := range identifier.FindAllString(names, -1) { // `from . import a` imports a module
			s.addCode(path.Join(base, name+".py"))
			s.addCode(path.Join(base, name, "__init__.py"))
		}
	}
	for _, declaration := range vocabularyNames.FindAllString(code, -1) {
		for _, name := range quotedFileName.FindAllStringSubmatch(declaration, -1) {
			s.add(path.Clean(name[1]))
		}
	}
}
