package parts

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
)

// Diff lists the settings in which other computes something else than s, each as "key: ours vs theirs".
// Untying the embeddings does not count, as it only stores the head apart. Tying them does, since some loaders then
// discard a stored head.
func (s *Spec) Diff(other *Spec) []string {
	d := &diff{reported: map[string]bool{}}
	d.compare("", "", reflect.ValueOf(s), reflect.ValueOf(other))
	if other.TiedEmbeddings && !s.TiedEmbeddings {
		d.lines = append(d.lines, "tie_word_embeddings: false vs true")
	}
	if len(d.lines) > 0 && s.Family != other.Family {
		return slices.Insert(d.lines, 0, fmt.Sprintf("model_type: %s vs %s", s.Family, other.Family))
	}
	return d.lines
}

// diff walks two specs field by field, so that no part's setting can be forgotten. It reports each key once.
type diff struct {
	lines    []string
	reported map[string]bool
}

func (d *diff) compare(key, where string, ours, theirs reflect.Value) {
	ours, theirs = reflect.Indirect(ours), reflect.Indirect(theirs)
	if a, b := describe(ours), describe(theirs); a != b {
		if !d.reported[key] {
			d.lines = append(d.lines, fmt.Sprintf("%s: %s vs %s%s", key, a, b, where))
		}
		d.reported[key] = true
		return
	}
	switch ours.Kind() {
	case reflect.Interface:
		d.compare(key, where, ours.Elem(), theirs.Elem())
	case reflect.Slice:
		for i := range min(ours.Len(), theirs.Len()) {
			if ours.Type() == reflect.TypeFor[[]BlockSpec]() && i > 0 {
				where = fmt.Sprintf(" in layer %d", i)
			}
			d.compare(key, where, ours.Index(i), theirs.Index(i))
		}
		if ours.Type() == reflect.TypeFor[BlockSpec]() {
			d.compare("sublayers", where, reflect.ValueOf(ours.Len()), reflect.ValueOf(theirs.Len()))
		}
	case reflect.Struct:
		for i := range ours.NumField() {
			field := ours.Type().Field(i)
			if tag := field.Tag.Get("key"); field.IsExported() && tag != "-" {
				d.compare(cmp.Or(tag, routingKeys[field.Name], field.Name), where, ours.Field(i), theirs.Field(i))
			}
		}
	}
}

// routingKeys stands in for tags on the fields of tensor.RoutingRule.
var routingKeys = map[string]string{
	"PerToken": "num_experts_per_tok", "Groups": "n_group", "KeptGroups": "topk_group",
	"Normalize": "norm_topk_prob", "Scale": "routed_scaling_factor",
}

// describe prints a number, a string or a flag, and only the type of anything that has fields or elements.
func describe(value reflect.Value) string {
	switch value.Kind() {
	case reflect.Invalid:
		return "none"
	case reflect.Interface, reflect.Slice, reflect.Struct:
		return value.Type().Name()
	case reflect.Float64:
		return fmt.Sprint(float32(value.Float())) // the forward pass computes in F32
	}
	return fmt.Sprint(value)
}
