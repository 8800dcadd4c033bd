package job

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite the table of flags in docs/commands.md")

func TestEveryFieldHasItsRow(t *testing.T) {
	var request Convert
	rows := map[string]any{"source": &request.Source, "output": &request.Output}
	for _, option := range request.Options() {
		rows[option.Key()] = option.Field
		option.setDefault()
		if !option.IsDefault() || !strings.Contains(option.Help, option.Argument) {
			t.Errorf("--%s does not hold its default, or its help lacks %q", option.Flag, option.Argument)
		}
	}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Convert]()) {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if key != "" && rows[key] != reflect.ValueOf(&request).Elem().FieldByIndex(field.Index).Addr().Interface() {
			t.Errorf("options.go has no row named %s for the field %s", key, field.Name)
		}
	}
}

func TestOptionsGoOnlyWithTheirTargets(t *testing.T) {
	for option, targets := range map[string][]string{
		`"double-quant": true`: {ToNF4}, `"calibrated": true`: {ToNF4}, `"layout": "gemm"`: {ToAWQ},
		`"awq-stages": "none"`: {ToAWQ}, `"tune": 1`: {ToNF4, ToAWQ}, `"calibration": "text"`: {ToNF4, ToAWQ},
		`"scales": "block"`: {ToFP8}, `"type": "BF16"`: {ToGGUF}, `"skip": ["mlp"]`: Targets,
		`"layout": "marlin"`: nil, `"group-size": 48`: nil, `"tune": -1`: nil, `"tune": 100001`: nil, `"seq-len": 1`: nil,
	} {
		for _, to := range Targets {
			required := map[string]string{ToGGUF: `"type": "f16", `}[to]
			_, err := accept(`{"source": "a", "output": "b", "to": "` + to + `", ` + required + option + `}`)
			if (err == nil) != slices.Contains(targets, to) {
				t.Errorf("%s with %s gives %v", to, option, err)
			}
		}
	}
}

func TestDocsTableListsEveryOption(t *testing.T) {
	const path, header, nextRow = "../docs/commands.md", "| Flag | Default | Meaning |\n| --- | --- | --- |\n", "| `--detach`"
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	before, rest, _ := strings.Cut(string(page), header)
	got, after, found := strings.Cut(rest, nextRow)
	if !found {
		t.Fatalf("%s has no table of flags that ends with --detach", path)
	}
	var want strings.Builder
	for _, option := range new(Convert).Options() {
		want.WriteString(docsRow(option))
	}
	if *update {
		if err := os.WriteFile(path, []byte(before+header+want.String()+nextRow+after), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if diff := cmp.Diff(want.String(), got); diff != "" {
		t.Errorf("%s is stale: run `go test ./job -update`\n%s", path, diff)
	}
}

func docsRow(option Option) string {
	name := "`" + strings.TrimSpace("--"+option.Flag+" "+strings.ToUpper(option.Argument)) + "`"
	if option.Docs != "" {
		name = "[" + name + "](" + option.Docs + ")"
	}
	preset := option.DefaultText()
	switch option.Field.(type) {
	case *bool, **bool:
		preset = map[bool]string{false: "off", true: "on"}[option.Default == true]
	case *string:
		if option.Default != nil {
			preset = "`" + preset + "`"
		}
	}
	usage := option.Usage()
	return fmt.Sprintf("| %s | %s | %s%s |\n", name, preset, strings.ToUpper(usage[:1]), usage[1:])
}
