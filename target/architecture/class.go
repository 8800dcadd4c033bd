package architecture

import (
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/checkpoint"
)

// maxNesting stops a config that nests models without end. Real ones reach a depth of five.
const maxNesting = 12

// class is a model class together with the models that one config nests in it.
type class struct {
	prefix string
	// kinds is keyed by generic paths.
	kinds map[string]Kind
	// roots holds the first components of those paths.
	roots            map[string]bool
	rules            []*rule
	output           string
	float32          []string
	initNeedsWeights bool
	hasParts         bool
	// hasMainBlocks says that some linear layer of a block is outside the towers.
	hasMainBlocks bool
	// isOnlyTowers says that none is, as in a classifier on CLIP's vision tower. The towers are then the main model.
	isOnlyTowers bool
}

// position is where a model sits in the outermost one.
type position struct {
	// prefix is empty, or a path with a final dot.
	prefix  string
	inTower bool
	// renames holds the key of the rules of each model around it. A list of rules applies only once to a name.
	renames []string
}

func newClass(name string, config *checkpoint.Config) *class {
	entry, _ := lookUp[classEntry]("class", name)
	c := &class{prefix: entry.Prefix + ".", output: entry.Output, kinds: map[string]Kind{}, roots: map[string]bool{}}
	c.add(entry, config, position{})
	if !c.hasMainBlocks {
		c.isOnlyTowers, c.rules, c.float32 = true, nil, nil
		c.add(entry, config, position{})
	}
	for path := range c.kinds {
		c.roots[firstComponent(path)] = true
	}
	return c
}

func (c *class) add(entry classEntry, config *checkpoint.Config, at position) {
	if len(at.renames) > maxNesting {
		return
	}
	if entry.Renames != "" && !slices.Contains(at.renames, entry.Renames) {
		c.addRules(entry.Renames, at.prefix)
	}
	c.float32 = append(c.float32, entry.Float32...)
	c.initNeedsWeights = c.initNeedsWeights || entry.InitNeedsWeights && !at.inTower
	c.hasParts = c.hasParts || len(entry.Nested) > 1
	for _, path := range slices.Sorted(maps.Keys(entry.Nested)) {
		nested := entry.Nested[path]
		inner := subConfig(config, nested.Config)
		c.roots[firstComponent(at.prefix+path)] = true
		if innerEntry, found := lookUp[classEntry]("class", nested.className(inner)); found {
			c.add(innerEntry, inner, position{
				prefix:  at.prefix + path + ".",
				inTower: at.inTower || nested.IsTower && !c.isOnlyTowers,
				renames: append(slices.Clip(at.renames), entry.Renames),
			})
		}
	}
	for kind, paths := range entry.Modules {
		if at.inTower && (kind == Linear || kind == Conv1D || kind.IsExperts()) {
			kind = Tower
		}
		c.hasMainBlocks = c.hasMainBlocks || !at.inTower && (kind == Linear || kind == Conv1D || kind == Subclass)
		for _, path := range paths {
			c.kinds[at.prefix+path] = kind
		}
	}
}

// addRules scopes a nested model's rules to its path, which a stored name may have with or without the base prefix.
func (c *class) addRules(key, prefix string) {
	scopes := []string{""}
	if prefix != "" {
		bare := strings.TrimPrefix(prefix, c.prefix)
		scopes = []string{c.prefix + bare, bare}
	}
	renames, _ := lookUp[renamesEntry]("renames", key)
	for _, entry := range renames.Rules {
		c.rules = append(c.rules, newRule(entry, scopes))
	}
}

func (n nestedEntry) className(config *checkpoint.Config) string {
	if entry, _ := lookUp[typeEntry]("type", modelType(config)); entry.Auto[n.Auto] != "" {
		return entry.Auto[n.Auto]
	}
	return n.Class
}

// subConfig returns nil, which reads as an empty config, if there is no object under a dotted key.
func subConfig(config *checkpoint.Config, key string) *checkpoint.Config {
	if key == "" {
		return config
	}
	for part := range strings.SplitSeq(key, ".") {
		raw, _ := config.Raw(part)
		config, _ = checkpoint.ParseConfig(raw)
	}
	return config
}

func modelType(config *checkpoint.Config) (name string) {
	_, _ = config.Get("model_type", &name) // a value that is not a string names no type
	return name
}

// locate finds the modules into which the class loads a stored tensor.
func (c *class) locate(name string) Location {
	names, action := rename(c.rules, name)
	location := c.locateRenamed(names)
	if location.Kind == Unknown {
		// The loader keeps a name that is right already, if the rules would spoil it.
		if module := parent(name); c.kinds[generic(module)] != Unknown {
			return c.locateRenamed([]string{name})
		}
	}
	location.IsStacked, location.IsRegrouped = action == stack, action == regroup
	return location
}

func (c *class) locateRenamed(names []string) (location Location) {
	for _, name := range names {
		path, kind := c.find(parent(name))
		location.Paths, location.Kind = append(location.Paths, path), kind
	}
	return location
}

// find adds the base prefix to a module's path or takes it away, where the class needs that.
func (c *class) find(path string) (string, Kind) {
	bare := strings.TrimPrefix(path, c.prefix)
	spellings := []string{bare, c.prefix + path, path}
	for _, spelling := range spellings {
		if kind := c.kinds[generic(spelling)]; kind != Unknown {
			return spelling, kind
		}
	}
	for _, spelling := range []string{path, bare, c.prefix + path} {
		if c.roots[firstComponent(spelling)] {
			return spelling, Unknown
		}
	}
	return path, Unknown
}

// isIndex reports whether a component of a path numbers the items of a list, as "3" or "expert_3" does.
func isIndex(component string) bool {
	digits := strings.TrimPrefix(component, "expert_")
	return digits != "" && strings.Trim(digits, "0123456789") == ""
}

// generic puts # in place of each index in a path.
func generic(path string) string {
	components := strings.Split(path, ".")
	for i, component := range components {
		if isIndex(component) {
			components[i] = "#"
		}
	}
	return strings.Join(components, ".")
}

func parent(name string) string { return name[:max(0, strings.LastIndexByte(name, '.'))] }

func firstComponent(path string) string {
	first, _, _ := strings.Cut(path, ".")
	return first
}
