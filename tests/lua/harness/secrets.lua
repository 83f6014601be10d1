-- Looks for a password in every form in which a program may print one.

local digest = require('digest')
local t = require('harness.test')

local secrets = {}

local function spelt(password, format)
    return (
        password:gsub('.', function(character)
            return format:format(character:byte())
        end)
    )
end

-- Fails if `text` has the password as text, in Base64, or as a list of bytes, which is how Rust's
-- derived `Debug`, JSON and YAML show it.
function secrets.check_hidden(text, password)
    text = tostring(text)
    t.lacks(text, password)
    t.lacks(text, digest.base64_encode(password:sub(1, #password - #password % 3)))
    local bare = text:lower():gsub('0x', ''):gsub('\\[nx]', ''):gsub('[%s,\\-]', '')
    t.lacks(bare, spelt(password, '%d'), 'the password in decimal')
    t.lacks(bare, spelt(password, '%02x'), 'the password in hexadecimal')
end

return secrets
