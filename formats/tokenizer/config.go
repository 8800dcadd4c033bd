package tokenizer

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

const configJSON = "tokenizer_config.json"

// standardTokens are the special tokens that every tokenizer class knows, in the order in which they get ids.
var standardTokens = strings.Fields("bos_token eos_token unk_token sep_token pad_token cls_token mask_token")

// config holds what the files beside the vocabulary say.
type config struct {
	Class              string             `json:"tokenizer_class"`
	AutoMap            json.RawMessage    `json:"auto_map"`
	AddBOS             *bool              `json:"add_bos_token"`
	AddPrefixSpace     *bool              `json:"add_prefix_space"`
	Legacy             bool               `json:"legacy"`
	SplitSpecialTokens bool               `json:"split_special_tokens"`
	FixMistralRegex    bool               `json:"fix_mistral_regex"`
	ExtraIDs           *uint16            `json:"extra_ids"`
	AddedByID          map[int]addedToken `json:"added_tokens_decoder"`

	modelType string
	// listsAllAdded says that AddedByID is from added_tokens_decoder, which replaces the older files.
	listsAllAdded bool
	// named holds the special tokens that have names, such as bos_token. A token that is set to null has no content.
	named      map[string]addedToken
	namedOrder []string
	// extra holds the special tokens without names. It is nil unless tokenizer_config.json has such a list.
	extra []addedToken
	// fallbackExtra is used where extra is nil.
	fallbackExtra []addedToken
}

func readConfig(ctx context.Context, files folder) (*config, error) {
	c := &config{named: map[string]addedToken{}, namedOrder: slices.Clone(standardTokens)}
	if err := files.parse(ctx, configJSON, c.readTokenizerConfig); err != nil {
		return nil, err
	}
	if err := files.parse(ctx, "config.json", c.readModelConfig); err != nil {
		return nil, err
	}
	c.listsAllAdded = c.AddedByID != nil
	if c.listsAllAdded {
		return c, nil
	}
	c.AddedByID = map[int]addedToken{}
	if err := files.parse(ctx, "special_tokens_map.json", c.readSpecialTokensMap); err != nil {
		return nil, err
	}
	return c, files.parse(ctx, "added_tokens.json", c.readAddedTokens)
}

func (c *config) readTokenizerConfig(content []byte) error {
	object, err := jsontext.DecodeObject(content, c)
	if err != nil {
		return err
	}
	c.extra, err = c.readSpecialTokens(object)
	return err
}

func (c *config) readModelConfig(content []byte) error {
	var model struct {
		Type  string `json:"model_type"`
		Class string `json:"tokenizer_class"`
	}
	_, err := jsontext.DecodeObject(content, &model)
	c.modelType, c.Class = model.Type, cmp.Or(c.Class, model.Class)
	return err
}

func (c *config) readSpecialTokensMap(content []byte) error {
	object, err := jsontext.DecodeObject(content, &struct{}{})
	if err != nil {
		return err
	}
	c.fallbackExtra, err = c.readSpecialTokens(object)
	return err
}

// readSpecialTokens records the named tokens of an object, and returns its list of unnamed ones.
func (c *config) readSpecialTokens(object []byte) (extra []addedToken, err error) {
	for key, value := range jsontext.Members(object) {
		isList := key == "extra_special_tokens" || key == "additional_special_tokens"
		switch {
		case isList && jsontext.IsObject(value):
			for name, token := range jsontext.Members(value) {
				err = cmp.Or(err, c.setNamed(name, token))
			}
		case isList && len(extra) == 0:
			err = json.Unmarshal(value, &extra)
			extra = append([]addedToken{}, extra...) // even a null list counts as one
		case slices.Contains(standardTokens, key), strings.HasSuffix(key, "_token") && value[0] == '"':
			err = c.setNamed(key, value)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		}
	}
	return extra, nil
}

func (c *config) setNamed(name string, value []byte) error {
	if _, isSet := c.named[name]; !isSet && !slices.Contains(standardTokens, name) {
		c.namedOrder = append(c.namedOrder, name)
	}
	token := addedToken{Special: true}
	err := json.Unmarshal(value, &token)
	token.Special = true
	c.named[name] = token
	return err
}

func (c *config) readAddedTokens(content []byte) error {
	var ids map[string]int
	if _, err := jsontext.DecodeObject(content, &ids); err != nil {
		return err
	}
	isSpecial := map[string]bool{}
	for _, token := range slices.Concat(c.extra, slices.Collect(maps.Values(c.named))) {
		isSpecial[token.Content] = true
	}
	for token, id := range ids {
		c.AddedByID[id] = addedToken{Content: token, Special: isSpecial[token], Normalized: !isSpecial[token]}
	}
	return nil
}

// setDefaults gives content to the named tokens that no file mentions.
func (c *config) setDefaults(tokens map[string]string) {
	for name, content := range tokens {
		if _, isSet := c.named[name]; !isSet {
			c.named[name] = addedToken{Content: content, Special: true}
		}
	}
}

// apply changes the definition, which was read from the file called source, as AutoTokenizer would.
func (c *config) apply(d *definition, source string) {
	if source == tokenizerJSON && !c.listsAllAdded {
		for _, token := range d.added {
			c.AddedByID[token.StatedID] = token
		}
	}
	class := c.chooseClass(source)
	// A tokenizer.json of another kind than its class is mislabelled: the class would drop every space, or spell
	// each word letter by letter. transformers makes this exception only for the repositories that it knows by name.
	if class != nil && source == tokenizerJSON && (class.isByteLevel != d.isByteLevel() || d.model.scores != nil) {
		class = nil
	}
	if class != nil {
		c.setDefaults(class.defaultTokens)
		if source == tokenizerJSON || source == vocabJSON { // the other files bring their own rules
			class.rebuild(d, c)
		}
	}
	if c.FixMistralRegex && strings.Contains(c.modelType, "stral") && len(d.preTokenizers) > 1 {
		d.preTokenizers[0] = splitByPattern(tekkenPattern)
	}
	c.addTokens(d, class != nil && class.resetsSpecialTokens)
	// With a tokenizer.json, its post-processor decides and add_bos_token is ignored.
	if source != tokenizerJSON && c.AddBOS != nil && *c.AddBOS {
		d.bos = c.named["bos_token"].Content
	}
	d.splitsSpecialTokens = c.SplitSpecialTokens
}

// addTokens appends the configured tokens, and then each special token that is not among them.
func (c *config) addTokens(d *definition, resetsSpecial bool) {
	for _, id := range slices.Sorted(maps.Keys(c.AddedByID)) {
		d.added = append(d.added, c.AddedByID[id])
	}
	var special []addedToken
	d.specialTokens = map[string]string{}
	for _, name := range c.namedOrder {
		if token := c.named[name]; token.Content != "" {
			special = append(special, token)
			d.specialTokens[name] = token.Content
		}
	}
	special = append(special, c.extra...)
	if c.extra == nil {
		special = append(special, c.fallbackExtra...)
	}
	isAdded := map[string]bool{}
	for _, token := range d.added {
		isAdded[token.Content] = true
	}
	for _, token := range special {
		if resetsSpecial {
			d.added = append(d.added, addedToken{Content: token.Content, Special: true})
		} else if !isAdded[token.Content] {
			d.added = append(d.added, token)
		}
	}
}
